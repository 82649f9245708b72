"""Tools and environments in TRL's convention: the model calls them, turn after turn, until it answers.

A tool's result is saved. An environment is restored instead, by a reset and the saved calls.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any

import msgspec
from transformers.utils.chat_template_utils import get_json_schema

from rollbook.consumers.agents.chat import Tool
from rollbook.consumers.agents.driving import Course, StageError, Task, load
from rollbook.consumers.agents.episode import Episode
from rollbook.infra.sandbox import SandboxError
from rollbook.infra.tasks import Strand, abandonable
from rollbook.schemas.config.agent import AgentConfig
from rollbook.schemas.errors import InputError, describe, redacted

Function = Callable[..., Any]
_InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_STATE_BYTES = 1 << 16  # of one attribute
_ROW_NAMES = ("label", "answer", "solution", "ground_truth")


class ToolLoop:
    """Implements `Driver`."""

    def __init__(self, config: AgentConfig, built_in: Mapping[str, Function]) -> None:
        self._config, self._schemas = config, dict[Function, Tool]()
        functions = [built_in.get(name) or load("agent.tools", name, config.folder) for name in config.tools]
        self._functions = {self._schema(it)["function"]["name"]: it for it in functions}
        if len(self._functions) < len(functions):
            raise InputError("config key agent.tools names two tools of the same name")
        self._factories: Any = config.environment and load("agent.environment", config.environment, config.folder)
        if self._factories:
            for factory in self._factories.values() if isinstance(self._factories, Mapping) else [self._factories]:
                if not callable(factory):
                    raise InputError(f"config key agent.environment: {factory!r:.40} is not a class or a function")
                if inspect.isclass(factory):
                    self._methods(factory)

    @property
    def has_tools(self) -> bool:
        return bool(self._schemas)

    async def drive(self, task: Task, episode: Episode, course: Course) -> None:
        tools = list(map(self._schema, self._functions.values()))
        if not self._factories:
            with course.stage("turns"):
                await self._converse(task, episode, tools, {}, abandonable)
            return
        async with AsyncExitStack() as stack:
            in_thread = stack.enter_context(Strand()).call  # an environment may hold what only one thread can use
            with course.stage("setup"):
                environment = await self._set_up(task, in_thread, stack)
                schemas = self._methods(type(environment))
                tools, methods = [*tools, *schemas.values()], {name: getattr(environment, name) for name in schemas}
            with course.stage("turns"):
                await self._converse(task, episode, tools, methods, in_thread)
            with course.stage("judge"):
                if hasattr(environment, "get_reward"):
                    episode.reward = await _call(environment.get_reward, {}, in_thread)
                episode.state = await in_thread(partial(_public_state, environment))

    async def _set_up(self, task: Task, in_thread: _InThread, stack: AsyncExitStack) -> Any:
        row = dict.fromkeys(() if task.label is None else _ROW_NAMES, task.label) | task.metadata
        row["prompt"], factory = task.prompt, self._factories
        if isinstance(factory, Mapping):
            if (name := row.pop("environment", None)) not in factory:
                raise StageError(f"the row's environment is {name!r:.40}, not one of {', '.join(factory)}")
            factory = factory[name]
        environment = await in_thread(factory)
        if isinstance(environment, AbstractAsyncContextManager):
            await stack.enter_async_context(environment)
        elif isinstance(environment, AbstractContextManager):
            await in_thread(environment.__enter__)
            stack.push_async_callback(in_thread, partial(environment.__exit__, None, None, None))
        parameters = inspect.signature(environment.reset).parameters
        if not any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        if (observation := await _call(environment.reset, row, in_thread)) is not None:
            if not isinstance(observation, str):
                raise StageError(f"reset returned {observation!r:.40}, not text or None")
            task.messages[-1]["content"] += observation
        return environment

    async def _converse(
        self, task: Task, episode: Episode, tools: list[Tool], methods: dict[str, Function], in_thread: _InThread
    ) -> None:
        messages = task.messages
        while (reply := await episode.chat(messages, tools)).finish_reason == "tool_calls":
            messages.append(reply.message)
            for call in reply.message["tool_calls"]:
                name, arguments = call["function"]["name"], msgspec.to_builtins(call["function"]["arguments"])
                if name in methods:
                    await episode.saved()
                    result = await self._use(methods[name], arguments, in_thread, stateful=True)
                elif name in self._functions:
                    result = await episode.once(call["id"], partial(self._use, self._functions[name], arguments))
                else:
                    result = f"Error: there is no tool {name:.80}; there is {', '.join([*self._functions, *methods])}"
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})

    async def _use(
        self,
        function: Function,
        arguments: dict[str, Any],
        in_thread: _InThread = abandonable,
        *,
        stateful: bool = False,
    ) -> str:
        seconds = self._config.tool_seconds
        try:
            async with asyncio.timeout(seconds) as deadline:
                text = str(await _call(function, arguments, in_thread))
        except SandboxError:  # which is not the model's doing
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            if deadline.expired() and stateful:
                raise StageError(
                    f"{function.__name__} took more than {seconds:g} s, and may still be running"
                ) from None
            text = f"Error: it took more than {seconds:g} s" if deadline.expired() else f"Error: {describe(error)}"
        return _shortened(text, self._config.tool_characters).encode(errors="replace").decode()

    def _methods(self, kind: type) -> dict[str, Tool]:
        found = dict(inspect.getmembers(kind, inspect.isfunction))
        if "reset" not in found:
            raise InputError(f"config key agent.environment: {kind.__name__} has no method reset")
        names = [name for name in found if name not in ("reset", "get_reward") and not name.startswith("_")]
        return {name: self._schema(found[name]) for name in names}

    def _schema(self, function: Function) -> Tool:
        if function not in self._schemas:
            try:
                self._schemas[function] = get_json_schema(function)
            except Exception as error:  # transformers has no common base for these
                raise InputError(f"a tool needs type hints, and a docstring with Args: {error}") from None
        return self._schemas[function]


async def _call(function: Function, arguments: dict[str, Any], in_thread: _InThread) -> Any:
    call = partial(function, **arguments)
    return await (call() if inspect.iscoroutinefunction(function) else in_thread(call))


def _shortened(text: str, most: int) -> str:
    """The middle goes, since a result or a traceback is at the end."""
    if (excess := len(text) - most) <= 0:
        return text
    return f"{text[: most // 2]}\n[{excess} characters left out]\n{text[most // 2 + excess :]}"


def _public_state(environment: object) -> dict[str, Any]:
    """Rewards run in other processes, so they get the attributes that JSON can hold. These are stored too."""
    state = {}
    for name in (name for name in dir(environment) if not name.startswith("_")):
        with suppress(Exception):  # a property is the user's code
            if len(data := msgspec.json.encode(getattr(environment, name))) <= _STATE_BYTES:
                state[name] = msgspec.json.decode(redacted(data.decode()))
    return state

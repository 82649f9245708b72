"""Runs users' functions in other processes, so that one which hangs or crashes costs one call and no more."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec

from rollbook.consumers.rewards.messages import Function, Greeting, Outcome, Question, Reply, Setup, Traits
from rollbook.consumers.rewards.waiting import Watch, outlast, together
from rollbook.infra.processes import Child, module
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.samples import Group, Sample

T = TypeVar("T")
_START_SECONDS = 300.0  # a reward's module may load a model
_GRACE_SECONDS = 1.0  # for a process to cancel its own late coroutines
_LONGEST_LINE = 1 << 33


class _LostError(Exception):
    """The process gave no answer, and has been killed."""


class _Grader:
    """One process, started when it is needed."""

    def __init__(self, setup: Setup, keys: Sequence[str]) -> None:
        self._setup, self._keys = setup, keys
        self._child: Child | None = None

    async def start(self) -> list[Traits]:
        self.stop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE)
            self._child = Child(module(f"{__package__}.host", str(theirs.fileno())), keep=[theirs.fileno()])
        try:
            greeting = await self._exchange(self._setup, Greeting, _START_SECONDS)
        except _LostError as error:
            names = " or ".join(function.name for function in self._setup.functions)
            raise InputError(f"config key {self._keys[0]}: {names} {error} while it was loaded") from None
        if greeting.error:
            self.stop()
            key, function = self._keys[len(greeting.traits)], self._setup.functions[len(greeting.traits)]
            raise InputError(f"config key {key}: {function.name} cannot be used: {greeting.error}")
        return greeting.traits

    async def ask(self, question: Question, grace: float) -> list[Outcome]:
        if not self._child or self._child.exit_code() is not None:
            await self.start()
        return await self._exchange(question, list[Outcome], self._setup.timeout_seconds, grace)

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._writer.close()
            self._child = None

    async def _exchange(self, message: Any, kind: type[T], seconds: float, grace: float = 0.0) -> T:
        line = b""
        try:
            async with asyncio.timeout(seconds + grace):
                self._writer.write(msgspec.json.encode(message) + b"\n")
                line = await self._reader.readuntil()
        except TimeoutError:
            raise _LostError(f"took more than {seconds:g} s") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise _LostError("crashed its process") from None
        finally:
            if not line:  # also when cancelled: its late answer must not pass for the next sample's
                self.stop()
        return msgspec.json.decode(line, type=kind)


class Graders:
    def __init__(self, setup: Setup, traits: list[Traits], processes: list[_Grader], outage_seconds: float) -> None:
        self.traits, self._functions, self._outage_seconds = traits, setup.functions, outage_seconds
        self._idle: asyncio.Queue[_Grader] = asyncio.LifoQueue()  # so that a process starts only when all are busy
        for process in reversed(processes):
            self._idle.put_nowait(process)

    async def run(self, function: int, group: Group, samples: Sequence[Sample], watch: Watch) -> list[Outcome]:
        """An outcome for each sample, or a filter's one. Raises `UnavailableError` if an outage lasts too long."""
        reach = self.traits[function].reach
        if reach == "sample" and len(samples) > 1:
            return await self._one_by_one(function, group, samples, watch)
        replies = list(map(_reply, samples))
        step = max((span.step for sample in group.samples for span in sample.versions), default=0)
        question = Question(
            function, group.prompt, group.label, group.metadata, group.prompt_tokens.tolist(), step, replies
        )
        try:
            return await outlast(partial(self._ask, question), self._outage_seconds, watch)
        except _LostError as error:
            if reach == "samples" and len(samples) > 1:  # only alone do they show whose fault it was
                return await self._one_by_one(function, group, samples, watch)
            return [Outcome(error=str(error))] * len(samples)
        finally:
            watch(None)

    async def _one_by_one(self, function: int, group: Group, samples: Sequence[Sample], watch: Watch) -> list[Outcome]:
        return [outcome for [outcome] in await together(self.run(function, group, [it], watch) for it in samples)]

    async def _ask(self, question: Question) -> list[Outcome]:
        grader = await self._idle.get()
        try:
            found = await grader.ask(question, _GRACE_SECONDS * (self.traits[question.function].reach == "samples"))
        finally:
            self._idle.put_nowait(grader)
        if outage := next((outcome.error for outcome in found if outcome.outage), None):
            raise UnavailableError(f"{self._functions[question.function].name} {outage}")
        return found


def _reply(it: Sample) -> Reply:
    own_prompt = None if it.own_prompt is None else it.own_prompt.tolist()
    return Reply(
        it.index, it.text, it.tokens.tolist(), it.finish_reason, it.reward, it.messages, it.episode, own_prompt
    )


@asynccontextmanager
async def graders(
    functions: Sequence[tuple[str, Function]], folder: str | None, config: RewardConfig
) -> AsyncIterator[Graders]:
    """Each function comes with the config key that named it. With no functions, no process is started."""
    listed = [function for _, function in functions]
    setup = Setup(listed, folder or ".", config.timeout_seconds, config.conversational)
    processes = [_Grader(setup, [key for key, _ in functions]) for _ in range(config.processes)]
    try:
        yield Graders(setup, await processes[0].start() if functions else [], processes, config.outage_seconds)
    finally:
        for process in processes:
            process.stop()

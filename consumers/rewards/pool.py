"""Scores samples in other processes, so that a reward which hangs or crashes costs one sample and no more."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Raw

from rollbook.consumers.rewards import host
from rollbook.consumers.rewards.host import Answer, Greeting
from rollbook.infra.processes import Child, module
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Prompt

T = TypeVar("T")
_START_SECONDS = 300.0  # a reward's module may load a model


class RewardError(Exception):
    """A sample has no reward. It is never given one in its place."""


class Scorer(Protocol):
    async def score(
        self, prompt: Prompt, texts: list[str], tokens: list[list[int]], alive: Callable[[], None]
    ) -> list[float]:
        """A reward for each sample of a group, or `RewardError`. Calls `alive` as it gets on."""


class _Grader:
    """One process, started when it is needed."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._child: Child | None = None

    async def start(self) -> Greeting:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        with theirs:
            arguments = [host.__name__, str(theirs.fileno()), self._config.name, self._config.folder or "."]
            self._child = Child(module(*arguments), keep=[theirs.fileno()])
        try:
            greeting = await self._receive(Greeting, _START_SECONDS)
        except RewardError as error:
            greeting = Greeting(error=str(error))
        if greeting.error:
            self.stop()
            raise InputError(f"config key reward.name: {self._config.name} cannot be used: {greeting.error}")
        return greeting

    async def ask(self, arguments: dict[str, Any]) -> float:
        if not self._child:
            await self.start()
        self._writer.write(msgspec.json.encode(arguments) + b"\n")
        answer = await self._receive(Answer, self._config.timeout_seconds)
        if answer.error:
            raise RewardError(answer.error)
        return answer.reward

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._writer.close()
            self._child = None

    async def _receive(self, kind: type[T], seconds: float) -> T:
        line = b""
        try:
            async with asyncio.timeout(seconds):
                line = await self._reader.readuntil()
        except TimeoutError:
            raise RewardError(f"the reward took more than {seconds:g} s") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RewardError("the reward's process died") from None
        finally:
            if not line:  # also when cancelled: its late answer must not pass for the next sample's
                self.stop()
        return msgspec.json.decode(line, type=kind)


class RewardPool:
    """Implements `Scorer`."""

    def __init__(self, graders: list[_Grader], greeting: Greeting) -> None:
        self.needs_label = greeting.needs_label
        self._arguments = greeting.arguments
        self._idle: asyncio.Queue[_Grader] = asyncio.Queue()
        for grader in graders:
            self._idle.put_nowait(grader)

    async def score(
        self, prompt: Prompt, texts: list[str], tokens: list[list[int]], alive: Callable[[], None]
    ) -> list[float]:
        shared = {"label": Raw(prompt.label), "prompt": Raw(prompt.content), "metadata": Raw(prompt.metadata)}

        async def one(index: int) -> float:
            known = shared | {"response": texts[index], "tokens": tokens[index]}
            grader = await self._idle.get()
            try:
                return await grader.ask({name: known[name] for name in self._arguments})
            except RewardError as error:
                raise RewardError(f"sample {index}: {error}") from None
            finally:
                self._idle.put_nowait(grader)
                alive()

        results = await asyncio.gather(*map(one, range(len(texts))), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [result for result in results if isinstance(result, float)]


@asynccontextmanager
async def reward_pool(config: RewardConfig) -> AsyncIterator[RewardPool]:
    graders = [_Grader(config) for _ in range(config.processes)]
    try:
        yield RewardPool(graders, await graders[0].start())
    finally:
        for grader in graders:
            grader.stop()

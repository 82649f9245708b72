"""The interface to an engine: token ids in, token ids out."""

from collections.abc import AsyncGenerator
from typing import Protocol

from msgspec import Struct

from rollbook.schemas.records import FinishReason


class Draw(Struct, frozen=True, array_like=True):
    """One sample to begin or to go on with."""

    index: int
    seed: int
    tokens: list[int]  # what it already has
    max_new_tokens: int  # on top of those
    routed: int = 0  # positions, the prompt's included, whose routed experts it already has


class Request(Struct, frozen=True):
    prompt: list[int]
    draws: list[Draw]
    temperature: float = 1.0
    top_p: float = 1.0
    stop_tokens: list[int] = []
    min_version: int = 0
    affinity: str = ""  # requests that share one go to the same engine, whose cache has their prefix


class Piece(Struct, frozen=True, array_like=True):
    """A sample's next tokens, all from one version. Logprobs are after temperature and before top-p."""

    index: int
    tokens: list[int]
    logprobs: list[float]
    version: int
    step: int
    finish_reason: FinishReason | None = None
    error: str | None = None  # this sample failed; the others go on
    experts: bytes = b""  # int16, for each further position before the newest token: the experts of every layer

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


class EngineState(Struct, frozen=True):
    version: int | None  # None until it has weights
    samples: int  # running or waiting
    fault: str | None = None  # why it is out of service


class Engine(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[list[Piece], None]:
        """Stream the samples' tokens. A stop token is kept. Closing the stream cancels the request.

        An empty list says that the request is waiting its turn on a working engine. A stream that ends with
        samples unfinished was interrupted. `InputError` means that the request can never succeed, and
        `UnavailableError` that it may later.
        """


class Member(Engine, Protocol):
    """An engine that a pool can choose."""

    async def state(self) -> EngineState: ...

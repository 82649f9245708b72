"""What every engine does around its model: it checks requests, holds them for their version, and streams replies."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager

from rollbook.consumers.engines.engine import EngineState, Piece, Request
from rollbook.schemas.errors import InputError, RollbookError, UnavailableError
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Version

Outlet = asyncio.Queue[Piece | RollbookError | None]  # None says only that the engine is alive
_REASSURE_SECONDS = 0.5


class Service(ABC):
    """Implements `Member`."""

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts
        self.version: Version | None = None
        self.fault: str | None = None
        self._samples = 0
        self._outlets: set[Outlet] = set()
        self._changed = asyncio.Event()
        self._reassured = 0.0

    @abstractmethod
    def _running(self, request: Request, outlet: Outlet) -> AbstractContextManager[None]:
        """Put the request's pieces in the outlet for as long as the block lasts."""

    async def state(self) -> EngineState:
        return EngineState(self.version.id if self.version else None, self._samples, self.fault)

    async def generate(self, request: Request) -> AsyncGenerator[list[Piece], None]:
        self._check(request)
        outlet: Outlet = asyncio.Queue()
        unfinished = len(request.draws)
        self._samples += unfinished
        try:
            await self._until(lambda: self.fault or (self.version and self.version.id >= request.min_version))
            if self.fault:
                raise UnavailableError(f"the engine is out of service: {self.fault}")
            self._outlets.add(outlet)
            with self._running(request, outlet):
                while unfinished:
                    items = [await outlet.get(), *(outlet.get_nowait() for _ in range(outlet.qsize()))]
                    pieces = [item for item in items if isinstance(item, Piece)]
                    ended = sum(piece.is_last for piece in pieces)
                    unfinished, self._samples = unfinished - ended, self._samples - ended
                    yield pieces
                    if unfinished and (error := next((it for it in items if isinstance(it, RollbookError)), None)):
                        raise error
        finally:
            self._samples -= unfinished
            self._outlets.discard(outlet)

    def serve(self, version: Version) -> None:
        self.version, self.fault = version, None
        self._notify()

    def suspend(self, reason: str) -> None:
        """Fail all requests, and refuse new ones until `serve`."""
        self.fault = reason
        self._fail_all(f"the engine is out of service: {reason}")
        self._notify()

    def withdraw(self) -> None:
        """It is loading: it has no weights, and no fault."""
        self.version = self.fault = None

    def reassure(self) -> None:
        """Call it whenever a token is made, so that requests which wait their turn do not time out."""
        if time.monotonic() - self._reassured > _REASSURE_SECONDS:
            self._reassured = time.monotonic()
            for outlet in self._outlets:
                outlet.put_nowait(None)

    def _fail_all(self, reason: str) -> None:
        for outlet in self._outlets:
            outlet.put_nowait(UnavailableError(reason))

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def _check(self, request: Request) -> None:
        if not request.prompt or not (0 <= request.temperature < math.inf and 0 < request.top_p <= 1):
            raise InputError("a request needs a prompt, a temperature of 0 or more, and a top_p above 0 and up to 1")
        for tokens in [request.prompt, *(draw.tokens for draw in request.draws)]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._facts.vocabulary:  # it would kill SGLang
                raise InputError(f"the request holds a token id outside the vocabulary of {self._facts.vocabulary}")
        for draw in request.draws:
            room = (self._facts.context or math.inf) - len(request.prompt) - len(draw.tokens)
            if not 0 < draw.max_new_tokens <= room:
                raise InputError(f"sample {draw.index} asks for {draw.max_new_tokens} tokens, with room for {room}")

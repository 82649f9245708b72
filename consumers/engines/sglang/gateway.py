"""The one way by which requests reach an SGLang server.

The server itself is never paused, so no crash can leave it paused. For an update the gateway holds new requests back,
aborts the running ones, and afterwards sends them again with the tokens that they have. Each request to the server
thus runs on one version, which makes version spans exact whatever its scheduler overlaps.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress

from msgspec.structs import replace

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.service import Outlet, Service
from rollbook.consumers.engines.sglang.client import Client, RefusedError
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Version

_ABORT_AGAIN_SECONDS = 0.1  # a request that was still on its way has missed the abort


class Gateway(Service):
    def __init__(self, facts: ModelFacts, max_samples: int) -> None:
        super().__init__(facts)
        self.client: Client | None = None
        self.experts = False  # whether the server can return routed experts
        self._slots = asyncio.Semaphore(max_samples)
        self.updating = False
        self.broken: str | None = None  # why a request failed. Only a new admission clears it
        self._sent = 0  # requests that the server has
        self._heard = 0.0

    @property
    def busy(self) -> bool:
        return self._sent > 0

    @property
    def silence(self) -> float:
        """For how long the server has had requests and said nothing."""
        return time.monotonic() - self._heard if self._sent else 0.0

    @asynccontextmanager
    async def held(self, seconds: float) -> AsyncIterator[None]:
        """The server has no requests while the block lasts. If the block fails, the engine is out of service."""
        assert self.client
        self.updating = True
        try:
            deadline = time.monotonic() + seconds
            await self.client.command("abort_request", {"abort_all": True})
            while not await self._drained():
                if time.monotonic() > deadline:
                    raise UnavailableError(f"{self.client.url} has not given up its requests in {seconds:g} s")
                await self.client.command("abort_request", {"abort_all": True})
            yield
        except BaseException as error:
            self.suspend(str(error) or "its update was cut short")
            raise
        finally:
            self.updating = False
            self._notify()

    def serve(self, version: Version) -> None:
        if not self.broken:
            super().serve(version)

    async def _drained(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ABORT_AGAIN_SECONDS):
                await self._until(lambda: not self._sent)
        return not self._sent

    @contextmanager
    def _running(self, request: Request, outlet: Outlet) -> Iterator[None]:
        tasks = [asyncio.create_task(self._sample(request, draw, outlet)) for draw in request.draws]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()  # closing its connection aborts it

    async def _sample(self, request: Request, draw: Draw, outlet: Outlet) -> None:
        rest: Draw | None = draw
        try:
            async with self._slots:
                while rest:
                    await self._until(lambda: not self.updating and not self.fault)
                    rest = await self._attempt(request, rest, outlet)
                    if rest and not self.updating:
                        await asyncio.sleep(_ABORT_AGAIN_SECONDS)  # someone else aborted it
        except (InputError, RefusedError) as error:
            outlet.put_nowait(error)
        except UnavailableError as error:
            self.broken = str(error)
            self.suspend(self.broken)

    async def _attempt(self, request: Request, draw: Draw, outlet: Outlet) -> Draw | None:
        """Returns what is left to do, if the server aborted it."""
        assert self.client and self.version
        tokens, routed, limit = list(draw.tokens), draw.routed, len(draw.tokens) + draw.max_new_tokens
        ended = False
        self._heard = self._heard if self._sent else time.monotonic()
        self._sent += 1
        try:
            async with aclosing(self.client.generate(request, draw, self.version, experts=self.experts)) as pieces:
                async for piece in pieces:
                    self._heard = time.monotonic()
                    tokens += piece.tokens
                    routed = len(request.prompt) + len(tokens) - 1 if piece.experts else routed
                    if piece.tokens and tokens[-1] in request.stop_tokens:
                        piece = replace(piece, finish_reason="stop")
                    elif len(tokens) >= limit and not piece.finish_reason:  # aborted at its very last token
                        piece = replace(piece, finish_reason="length")
                    if not ended and (piece.tokens or piece.experts or piece.is_last):
                        outlet.put_nowait(piece)
                        self.reassure()
                    ended = ended or piece.is_last
        finally:
            self._sent -= 1
            if not self._sent:
                self._notify()
        return None if ended else Draw(draw.index, draw.seed, tokens, limit - len(tokens), routed)

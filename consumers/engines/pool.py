"""Many engines as one. They may join, leave, fail and come back at any time."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, aclosing, suppress

from msgspec import Struct

from rollbook.consumers.engines.engine import EngineState, Member, Piece, Request
from rollbook.schemas.errors import UnavailableError

POLL_SECONDS = 0.25
ANSWER_SECONDS = 10.0
_REMEMBERED = 65_536  # affinities


class _Seat(Struct, eq=False):
    name: str
    engine: Member
    state: EngineState
    ours: int = 0  # samples that this pool has there
    others: int = 0  # and that other pools had, when it was last asked
    streams: set[asyncio.Timeout] = set()


class Pool:
    """Implements `Engine` while `run` is running. `discover` names the engines that are up, and `connect` opens one."""

    def __init__(
        self,
        discover: Callable[[], Awaitable[Collection[str]]],
        connect: Callable[[str], AbstractAsyncContextManager[Member]],
    ) -> None:
        self._discover, self._connect = discover, connect
        self._seats: dict[str, _Seat] = {}
        self._homes: OrderedDict[str, str] = OrderedDict()
        self.joined = asyncio.Event()  # set once any engine has answered

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            watchers: dict[str, asyncio.Task[None]] = {}
            while True:
                with suppress(UnavailableError):  # those already known go on serving
                    for name in await self._discover():
                        if name not in watchers or watchers[name].done():
                            watchers[name] = group.create_task(self._watch(name))
                await asyncio.sleep(POLL_SECONDS)

    async def generate(self, request: Request) -> AsyncGenerator[list[Piece], None]:
        while not (seat := self._choose(request.affinity)):
            await asyncio.sleep(POLL_SECONDS / 5)
            yield []
        seat.ours += len(request.draws)
        try:
            async with aclosing(seat.engine.generate(request)) as stream:
                while (pieces := await self._next(seat, stream)) is not None:
                    yield pieces
        except UnavailableError as error:
            seat.state = EngineState(seat.state.version, 0, str(error))  # until it says otherwise
            raise UnavailableError(f"{seat.name}: {error}") from None
        finally:
            seat.ours -= len(request.draws)

    async def _next(self, seat: _Seat, stream: AsyncGenerator[list[Piece], None]) -> list[Piece] | None:
        try:
            async with asyncio.timeout(None) as cut:  # `_watch` makes it expire if the engine freezes
                seat.streams.add(cut)
                try:
                    return await anext(stream, None)
                finally:
                    seat.streams.discard(cut)
        except TimeoutError:
            raise UnavailableError("it has stopped answering") from None

    def _choose(self, affinity: str) -> _Seat | None:
        """The affinity's engine while it works, and otherwise the least loaded. None while all are starting."""
        working = [seat for seat in self._seats.values() if not seat.state.fault]
        if not working:
            faults = [f"{seat.name}: {seat.state.fault}" for seat in self._seats.values()]
            raise UnavailableError(faults[0] if faults else "no engine is running")
        if not (serving := [seat for seat in working if seat.state.version is not None]):
            return None
        home = self._homes.pop(affinity, None)
        seat = min(serving, key=lambda it: (it.name != home, it.ours + it.others))
        if affinity:
            self._homes[affinity] = seat.name
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        return seat

    async def _watch(self, name: str) -> None:
        """Keep an engine's state fresh until it stops answering."""
        async with self._connect(name) as engine:
            seat = _Seat(name, engine, EngineState(None, 0))
            with suppress(UnavailableError, TimeoutError):
                while True:
                    ours = seat.ours
                    async with asyncio.timeout(ANSWER_SECONDS):
                        seat.state = await engine.state()
                    seat.others = max(0, seat.state.samples - max(ours, seat.ours))
                    self._seats[name] = seat
                    self.joined.set()
                    await asyncio.sleep(POLL_SECONDS)
            self._seats.pop(name, None)
            while seat.ours:  # the connection must outlast its streams
                for cut in seat.streams:
                    if not cut.expired():
                        cut.reschedule(0)
                await asyncio.sleep(0.01)

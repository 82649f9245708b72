"""What every role's process does around its work: it hears signals, finds the coordinator, and shows its health."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any

from prometheus_client import REGISTRY, generate_latest

from rollbook import connections
from rollbook.consumers.engines.engine import Member
from rollbook.infra import rpc
from rollbook.infra.tasks import race
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.errors import UnavailableError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StoppedError(Exception):
    """The role was stopped before it had begun."""


class Daemon:
    def __init__(self, folder: RunFolder, name: str, host: str | None = None, port: int = 0) -> None:
        self.folder, self.name, self.manifest = folder, name, folder.manifest()
        self.config = self.manifest.config
        self.listener = rpc.Listener(host or self.config.network.host, port)

    def run(self, work: Callable[[asyncio.Event], Awaitable[None]]) -> None:
        """`work` is given an event that a signal sets, and then has `supervisor.stop_seconds` to hand in its work."""

        async def main() -> None:
            stop = asyncio.Event()
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await race(work(stop), self._hurry(stop))

        with suppress(StoppedError):
            asyncio.run(main())

    @asynccontextmanager
    async def joined(
        self, stopped: Callable[[], bool], engine: Member | None = None
    ) -> AsyncIterator[tuple[Queue, Reporter]]:
        """Connected to the coordinator, and reporting to it. An `engine` is offered to the run's workers."""
        reporter, found = Reporter(self.name), asyncio.Event()

        async def ready() -> bool:
            report = reporter.report
            return found.is_set() and (report.version is not None if engine else not report.error)

        async with AsyncExitStack() as stack:
            if engine or self.listener.port:
                offered = connections.offer(
                    self.folder, Member if engine else object, engine, self.listener, pages(ready)
                )
                address = await stack.enter_async_context(offered)
                if engine:
                    reporter.offer(address)
            await self._find_coordinator(reporter, stopped)
            found.set()
            queue = await stack.enter_async_context(connections.queue(self.folder, self.config.queue.reconnect_seconds))
            reporting = asyncio.create_task(reporter.run(queue))
            try:
                yield queue, reporter
            finally:
                reporting.cancel()
                await asyncio.gather(reporting, return_exceptions=True)

    async def _find_coordinator(self, reporter: Reporter, stopped: Callable[[], bool]) -> None:
        seconds = self.config.queue.reconnect_seconds
        deadline = time.monotonic() + seconds
        async with connections.queue(self.folder, patience=0) as queue:
            while not stopped():
                try:
                    await queue.report(reporter.report)
                    return
                except UnavailableError as error:
                    if time.monotonic() > deadline:
                        raise UnavailableError(f"{error}, after {seconds:g} s of waiting for it") from None
                    reporter.say("waiting for the coordinator")
                await asyncio.sleep(0.1)
        raise StoppedError

    async def _hurry(self, stop: asyncio.Event) -> None:
        await stop.wait()
        await asyncio.sleep(seconds := self.config.supervisor.stop_seconds)
        raise UnavailableError(f"it could not hand in its work within {seconds:g} s of being stopped")


async def _no_metrics() -> Iterable[Any]:
    return ()


def pages(
    ready: Callable[[], Awaitable[bool]], metrics: Callable[[], Awaitable[Iterable[Any]]] = _no_metrics
) -> dict[str, rpc.Page]:
    """The two that a probe may call without a token say one word each."""

    async def health() -> tuple[int, str]:
        return 200, "ok\n"

    async def readiness() -> tuple[int, str]:
        return (200, "ready\n") if await ready() else (503, "unready\n")

    async def exposition() -> tuple[int, str]:
        families = [*REGISTRY.collect(), *await metrics()]
        return 200, generate_latest(SimpleNamespace(collect=lambda: families)).decode()

    return {"health": rpc.Page(health, True), "ready": rpc.Page(readiness, True), "metrics": rpc.Page(exposition)}

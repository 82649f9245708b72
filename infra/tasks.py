"""Work that can be given up: coroutines that stand or fall together, and blocking calls."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_HOLD_SECONDS = 0.05


async def race(*work: Awaitable[Any]) -> None:
    """Run all until one ends, cancel the rest and wait for them, and raise the first one's own exception."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()


async def give_up(task: asyncio.Future[Any], seconds: float) -> None:
    """Cancel a task and wait for it to clean up. If that takes too long, cancel that too, and wait no more."""
    try:
        if task.cancel():
            await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()


async def abandonable(function: Callable[..., T], *arguments: Any) -> T:
    with Strand() as strand:
        return await strand.call(partial(function, *arguments))


class Strand:
    """Runs blocking calls in turn, in a thread that neither a cancellation nor the process's exit waits for."""

    def __enter__(self) -> "Strand":
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._calls.put(None)

    async def call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._calls.put((future, function))
        return await asyncio.wrap_future(future)

    def _serve(self) -> None:
        for future, function in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except StopIteration as error:  # which no asyncio future can hold
                    future.set_exception(RuntimeError(repr(error)))
                except BaseException as error:
                    future.set_exception(error)


class Batch(Generic[T]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self.awaited, self.sent = asyncio.Event(), asyncio.Event()

    async def wait(self) -> None:
        """Until it is sent."""
        self.awaited.set()
        await self.sent.wait()


class Batcher(Generic[T]):
    """Items that come while one batch is being sent share the next. Only `run` sends, so batches never overlap.

    A batch that nobody waits for yet is held for a moment, so that more items can join it.
    """

    def __init__(self, send: Callable[[list[T]], Awaitable[None]]) -> None:
        self._send = send
        self._next: Batch[T] = Batch()
        self._last: Batch[T] | None = None
        self._work = asyncio.Event()

    def post(self, *items: T) -> Batch[T]:
        self._next.items += items
        self._last = self._next
        self._work.set()
        return self._next

    async def drain(self) -> None:
        if self._last:
            await self._last.wait()

    async def run(self) -> None:
        while await self._work.wait():
            with suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_SECONDS):
                    await self._next.awaited.wait()
            self._work.clear()
            batch, self._next = self._next, Batch()
            await self._send(batch.items)
            batch.sent.set()

"""Work that can be given up: coroutines that stand or fall together, and blocking calls."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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


class Batcher(Generic[T]):
    """Items that come while one batch is being sent share the next. Only `run` sends, so batches never overlap."""

    def __init__(self, send: Callable[[list[T]], Awaitable[None]]) -> None:
        self._send = send
        self._waiting: list[T] = []
        self._sent = asyncio.Event()  # set once those now waiting are sent
        self._last: asyncio.Event | None = None
        self._work = asyncio.Event()

    def post(self, *items: T) -> asyncio.Event:
        """The event is set once they are sent."""
        self._waiting += items
        self._last = self._sent
        self._work.set()
        return self._sent

    async def drain(self) -> None:
        if self._last:
            await self._last.wait()

    async def run(self) -> None:
        while await self._work.wait():
            self._work.clear()
            waiting, sent, self._waiting, self._sent = self._waiting, self._sent, [], asyncio.Event()
            await self._send(waiting)
            sent.set()

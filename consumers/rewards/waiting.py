"""Waiting for rewards: for several at once, and through the outage of a service."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from rollbook.schemas.errors import UnavailableError

T = TypeVar("T")
Watch = Callable[[str | None], None]  # told None when scoring gets on, and the cause while an outage holds it up


def pauses() -> Iterator[float]:
    """Growing, and uneven so that a service which comes back is not met by every caller at once."""
    pause = 0.05
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, 5.0)


async def outlast(attempt: Callable[[], Awaitable[T]], seconds: float, watch: Watch) -> T:
    """Call `attempt` again while it raises `UnavailableError`, for `seconds` from its first failure."""
    deadline, waits = None, pauses()
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() >= deadline:
                raise UnavailableError(
                    f"the reward service has not worked for {seconds:g} s (reward.outage_seconds): {error}"
                ) from None
            watch(str(error))
        await asyncio.sleep(min(next(waits), deadline - time.monotonic()))


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Every result or, once the rest have been cancelled, the first exception itself."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise

"""Coroutines that stand or fall together."""

import asyncio
from collections.abc import Awaitable
from typing import Any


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

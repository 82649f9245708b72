"""Locks that the kernel frees when their holder dies."""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from rollbook.schemas.errors import FencedError

_PATIENCE_SECONDS = 2.0  # a holder that was just killed takes a moment to go


def lock(path: Path, refusal: str) -> IO[bytes]:
    """Hold `path` until the returned file is closed, or raise `refusal`."""
    file = path.open("ab")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _take(file):
        if time.monotonic() > deadline:
            file.close()
            raise FencedError(refusal)
        time.sleep(0.05)
    return file


@asynccontextmanager
async def turn(path: Path, seconds: float) -> AsyncIterator[None]:
    """Hold `path` for the block. After `seconds` its holder is taken to be frozen, and the block runs anyway."""
    deadline = time.monotonic() + seconds
    with path.open("ab") as file:
        while not _take(file) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        yield


def is_held(file: IO[bytes]) -> bool:
    """Whether a live process holds the lock on an open file."""
    if not _take(file, fcntl.LOCK_SH):
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _take(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

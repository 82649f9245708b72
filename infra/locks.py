"""Locks that the kernel frees when their holder dies."""

import fcntl
import time
from pathlib import Path
from typing import IO

from rollbook.schemas.errors import FencedError

_PATIENCE_SECONDS = 2.0  # a holder that was just killed takes a moment to go


def lock(path: Path, refusal: str) -> IO[bytes]:
    """Hold `path` until the returned file is closed, or raise `refusal`."""
    file = path.open("ab")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() > deadline:
                file.close()
                raise FencedError(refusal) from None
            time.sleep(0.05)


def is_held(file: IO[bytes]) -> bool:
    """Whether a live process holds the lock on an open file."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False

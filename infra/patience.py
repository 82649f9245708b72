"""Sitting out the failures of a service that is expected back."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from rollbook.schemas.errors import UnavailableError

T = TypeVar("T")
logger = logging.getLogger(__name__)


def patiently(attempt: Callable[[], T], seconds: float) -> T:
    """Call `attempt` again while it raises `UnavailableError`, for `seconds` from its first failure."""
    deadline, pause = None, 0.05
    while True:
        try:
            return attempt()
        except UnavailableError as error:
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() >= deadline:
                raise
            logger.warning("trying again: %s", error)
        time.sleep(pause)
        pause = min(2 * pause, 2.0)

"""An event loop whose clock jumps to the next timer, so that hours pass in seconds and load changes nothing."""

import asyncio
import selectors
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import patch


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list:
        if timeout is None:
            raise RuntimeError("every task is waiting, and no timer is set")
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._virtual = _Clock()
        super().__init__(self._virtual)

    def time(self) -> float:
        return self._virtual.now

    def _write_to_self(self) -> None:
        """It never sleeps, so it needs no waking."""

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """No thread was started."""


def _at_once(executor: ThreadPoolExecutor, work, /, *arguments, **options) -> Future:
    done = Future()
    try:
        done.set_result(work(*arguments, **options))
    except Exception as error:
        done.set_exception(error)
    return done


def run(main: Coroutine) -> object:
    """What is handed to a thread pool is done on the spot, and takes no time."""
    with patch.object(ThreadPoolExecutor, "submit", _at_once), asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)

"""Independent jobs on a few threads."""

import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Job = TypeVar("Job")
_MOST_THREADS = 4  # by default. Each holds buffers, and memory bandwidth runs out


def share(jobs: Iterable[Job], work: Callable[[Iterable[Job]], None], threads: int | None) -> None:
    """Call `work` once on each thread, with jobs that no other thread gets. No thread outlives this call.

    The caller's own thread takes no job, so Ctrl-C never lands in the middle of one.
    """
    waiting = deque(jobs)

    def take() -> Iterable[Job]:
        while True:
            try:
                yield waiting.popleft()
            except IndexError:
                return

    def run(core: int) -> None:
        try:
            if count > 1:
                _stay_on(core)
            work(take())
        finally:
            waiting.clear()

    cores = _cores()
    random.SystemRandom().shuffle(cores)  # other processes on this host do the same
    count = max(1, min(threads or min(len(cores), _MOST_THREADS), len(waiting)))
    with ThreadPoolExecutor(count, "rollbook-weights") as pool:
        try:
            for future in [pool.submit(run, cores[i % len(cores)]) for i in range(count)]:
                future.result()
        finally:
            waiting.clear()


def _cores() -> list[int]:
    return list(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


def _stay_on(core: int) -> None:
    """In a virtual machine, Linux wakes a thread that waited for the GIL on the holder's core, and leaves it there.

    A thread on a busy core just takes fewer jobs.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a container may forbid it, or have just lost the core
            os.sched_setaffinity(0, [core])

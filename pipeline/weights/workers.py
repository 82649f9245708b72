"""Independent jobs on a few threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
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

    def run() -> None:
        try:
            work(take())
        finally:
            waiting.clear()

    count = max(1, min(threads or min(_cores(), _MOST_THREADS), len(waiting)))
    with ThreadPoolExecutor(count, "rollbook-weights") as pool:
        try:
            for future in [pool.submit(run) for _ in range(count)]:
                future.result()
        finally:
            waiting.clear()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

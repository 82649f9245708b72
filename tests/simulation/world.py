"""Processes, threads and event loops in virtual time. Threads are greenlets, so one seed decides every interleaving."""

import asyncio
import concurrent.futures
import heapq
import itertools
from collections import deque
from contextlib import suppress

from greenlet import getcurrent, greenlet

_MOST_TURNS = 10_000  # of one event loop, with no time passing


class Killed(BaseException):
    """Unwinds a dead process, which can touch neither the disk nor the network on its way out."""


class Violation(AssertionError):
    pass


class World:
    def __init__(self, random):
        self.random, self.now, self.over = random, 0.0, False
        self.thread = None  # the one that is running
        self.scheduler = getcurrent()
        self.trace, self.violations = [], []
        self._agenda, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def run(self, until):
        while self._agenda and not self.over and self.now < until:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)

    def note(self, what):
        self.trace.append((self.now, self.thread.process.name if self.thread else "", what))

    def violate(self, what):
        self.note(f"VIOLATION: {what}")
        self.violations.append(what)
        self.over = True

    def sleep(self, seconds):
        """Block the running thread. Code outside any process, such as the audit, takes no time."""
        if self.thread:
            self.thread.park(seconds)

    def check_alive(self):
        if self.thread and self.thread.process.dead:
            raise Killed

    def monotonic(self):
        return self.now + (self.thread.process.skew if self.thread else 0)

    def time(self):
        return 1.8e9 + self.monotonic() + (self.thread.process.wall_skew if self.thread else 0)


class Thread(greenlet):
    def __init__(self, process, work):
        super().__init__(parent=process.world.scheduler)
        self.process, self._work, self.loop, self._ticket = process, work, None, 0
        process.threads.append(self)
        self.wake()

    def run(self):
        with suppress(Killed):
            self._work()

    def park(self, seconds=None):
        world = self.process.world
        world.check_alive()
        if seconds is not None:
            world.after(seconds, self._resume, self._ticket)
        world.scheduler.switch()
        world.check_alive()

    def wake(self):
        self.process.world.after(0, self._resume, self._ticket)

    def enter(self):
        world = self.process.world
        world.thread, self._ticket = self, self._ticket + 1
        asyncio._set_running_loop(self.loop)
        try:
            self.switch()
        finally:
            world.thread = None
            asyncio._set_running_loop(None)

    def _resume(self, ticket):
        process = self.process
        if ticket != self._ticket or process.dead:
            return
        if process.thaws > process.world.now:
            process.world.after(process.thaws - process.world.now + 1e-9, self._resume, ticket)
        else:
            self.enter()


class Future(concurrent.futures.Future):
    def result(self, timeout=None):
        if not self.done():
            thread = getcurrent()
            self.add_done_callback(lambda _: thread.wake())
            thread.park()
        return super().result()


class Executor(concurrent.futures.Executor):
    def __init__(self, process, max_workers=None, thread_name_prefix=""):
        self._process, self._idle, self._jobs, self._last = process, max_workers or 8, deque(), None

    def submit(self, function, /, *arguments, **named):
        future = self._last = Future()
        self._jobs.append((future, function, arguments, named))
        if self._idle:
            self._idle -= 1
            Thread(self._process, self._work)
        return future

    def shutdown(self, wait=True, *, cancel_futures=False):
        if wait and self._last:
            with suppress(Exception):
                self._last.result()

    def _work(self):
        while self._jobs:
            future, function, arguments, named = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **named))
                except Exception as error:
                    future.set_exception(error)
        self._idle += 1


class Loop(asyncio.BaseEventLoop):
    """The standard loop, with a selector that parks its thread."""

    def __init__(self, process):
        super().__init__()
        self._process, self._selector, self._selecting, self._turns = process, self, None, 0
        self._default_executor, self.tasks = Executor(process), []

    def time(self):
        return self._process.world.now + self._process.skew

    def select(self, timeout):
        self._process.world.check_alive()
        self._turns += 1
        if timeout != 0 or self._turns > _MOST_TURNS:
            if timeout == 0:
                self._process.world.violate(f"{self._process.name} spins without waiting")
            self._selecting, self._turns = getcurrent(), 0
            self._selecting.park(timeout)
            self._selecting = None
        return ()

    def create_task(self, coroutine, **options):
        self.tasks.append(task := asyncio.Task(coroutine, loop=self, **options))
        return task

    def call_exception_handler(self, context):
        if not self._process.dead and "handle" in context:  # the rest come when the collector happens to run
            self._process.world.violate(f"a callback of {self._process.name} raised {context['exception']!r}")

    def call(self, function, *arguments):
        """As anyio's `BlockingPortal`."""
        future = Future()

        async def run():
            try:
                future.set_result(await function(*arguments))
            except Exception as error:
                future.set_exception(error)

        self.call_soon_threadsafe(lambda: self.create_task(run()))
        return future.result()

    def unwind(self):
        for task in self.tasks:  # which may grow
            while not task.done():
                try:
                    task.get_coro().throw(Killed())
                except BaseException:
                    break

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        if self._selecting:
            self._selecting.wake()

    def __del__(self):
        pass


class Process:
    """Runs `main(process)` on a loop of its own. `ended(process, outcome)` is told once, however it ends."""

    def __init__(self, world, role, name, main, ended):
        self.world, self.role, self.name, self._main, self._ended = world, role, name, main, ended
        self.dead, self.thaws, self.cut_off_until = False, 0.0, 0.0
        self.skew, self.wall_skew = world.random.uniform(0, 100), 0.0
        self.threads, self.loop, self.stop = [], Loop(self), asyncio.Event()
        Thread(self, self._run).loop = self.loop

    def kill(self, outcome="killed"):
        if not self.dead:
            self.dead = True
            self.world.after(0, self.reap)
            self._ended(self, outcome)

    def reap(self):
        self.dead = True
        for thread in self.threads:
            if thread:  # begun, and not ended
                thread.enter()
        self.threads.clear()

    def _run(self):
        task = self.loop.create_task(self._main(self))
        try:
            while not task.done():
                self.loop._run_once()
            self.kill(task.exception() or "done")
        finally:
            self.loop.unwind()

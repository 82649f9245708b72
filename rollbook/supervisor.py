"""Runs the roles as processes until the run ends, and starts again any that dies."""

import asyncio
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollbook import connections, placement
from rollbook.connections import COORDINATOR
from rollbook.daemon import STOP_SIGNALS
from rollbook.display import Progress
from rollbook.infra import logs
from rollbook.infra.processes import LOST, Process, last_lines
from rollbook.pipeline import checkpoints
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.placement import Job, Launch
from rollbook.schemas.config import Config
from rollbook.schemas.errors import EXIT_CODE, RollbookError, UnavailableError
from rollbook.schemas.records import Status
from rollbook.watchdog import Watchdog

_TICK_SECONDS = 0.1
_SCALE_SECONDS = 1.0
_UNPLACED_SECONDS = 15.0  # a wait for a node is mentioned once it has lasted this long
_MAX_CRASHES = 3  # exceptions in a row; unlike a kill, the same one is likely to come again


class Role:
    def __init__(self, job: Job, launch: Launch, log: Path) -> None:
        self.job, self._launch, self.log = job, launch, log
        self.restarts = self.crashes = 0  # since the run last got on
        self.start()

    def start(self) -> None:
        self.process, self.started = self._launch(self.job, self.log), time.monotonic()
        self.heard: float | None = None  # when it last answered, if it is the coordinator
        self.mentioned = False

    def cause(self, code: int) -> str:
        if code > 0:
            return logs.last_words(last_lines(self.log))
        return (
            "its node was lost"
            if code == LOST
            else f"it got {signal.Signals(-code).name}"
            if code
            else "it was stopped"
        )


def supervise(folder: RunFolder, config: Config, progress: Progress) -> int | None:
    """Returns the signal that stopped the run, if one did. The caller holds the run's `train` claim."""
    status = asyncio.run(connections.status(folder))
    progress.begin(status)
    if not _finished(folder, config, status) or status.evaluating:
        folder.logs.mkdir(parents=True, exist_ok=True)
        with placement.launcher(folder.location, config) as launch, _noted_signals() as signals:
            asyncio.run(_Supervisor(folder, config, launch, progress, signals).run(status))
        if signals:
            return signals[0]
    if config.kafka.brokers:
        from rollbook.consumers.relay import send_rest

        send_rest(folder)
    return None


def _finished(folder: RunFolder, config: Config, status: Status) -> bool:
    return status.step >= config.train.steps and config.train.steps in checkpoints.steps(folder.store)


class _Supervisor:
    def __init__(
        self, folder: RunFolder, config: Config, launch: Launch, progress: Progress, signals: list[int]
    ) -> None:
        self._folder, self._config, self._launch = folder, config, launch
        self._progress, self._signals = progress, signals
        self._roles: dict[str, Role] = {}
        self._leaving: list[Role] = []
        self._given_up: set[str] = set()
        self._scaled = 0.0
        origin = folder.manifest().origin
        self._generating = not origin or origin.step < config.train.steps
        self._collector: Process | None = None
        self._collected = time.monotonic()

    async def run(self, status: Status) -> None:
        self._generating |= bool(status.evaluating)
        try:
            async with connections.queue(self._folder, patience=0) as queue:
                await self._watch(queue, status)
        finally:
            self._stop()

    async def _watch(self, queue: Queue, status: Status) -> None:
        watchdog = Watchdog(self._config.supervisor, status)
        while not self._signals:
            self._scale()
            ended = {role: code for role in self._roles.values() if (code := role.process.exit_code()) is not None}
            before, starved = status, False
            with suppress(UnavailableError):  # the coordinator is starting, or is about to be restarted
                if self._roles[COORDINATOR] not in ended:
                    status = await queue.status()
                    self._roles[COORDINATOR].heard = time.monotonic()
                    fresh = status.version and status.version.id > self._progress.shown
                    self._progress.update(status, await queue.versions() if fresh else [])
                    starved = bool(ended) and await queue.starved()
            if (status.step, status.accepted) != (before.step, before.accepted):
                for role in self._roles.values():
                    role.restarts = role.crashes = 0
            for role, code in ended.items():
                done = role.job.name == "trainer" and (
                    (starved and not code) or _finished(self._folder, self._config, status)
                )
                if not done:
                    self._restart(role, code, role.cause(code))
                elif not status.evaluating:
                    return
            self._check_silence()
            self._collect()
            watchdog.check(status)
            await asyncio.sleep(_TICK_SECONDS)

    def _scale(self) -> None:
        """Start and stop workers and engines as the stored config says, which `rollbook scale` changes."""
        if time.monotonic() - self._scaled < _SCALE_SECONDS:
            return
        self._scaled = time.monotonic()
        wanted = {job.name: job for job in placement.jobs(self._folder.manifest().config, generating=self._generating)}
        for role in list(self._leaving):
            if (
                role.process.exit_code() is not None
                or self._scaled - role.started > self._config.supervisor.stop_seconds
            ):
                role.process.kill()
                self._leaving.remove(role)
        for name in self._roles.keys() - wanted.keys():
            self._progress.note(f"Stopping {name}")
            self._leaving.append(role := self._roles.pop(name))
            role.process.ask_to_stop()
            role.started = self._scaled
        self._given_up &= wanted.keys()
        busy = self._roles.keys() | self._given_up | {role.job.name for role in self._leaving}
        for name, job in wanted.items():
            if name not in busy:
                self._roles[name] = Role(job, self._launch, self._folder.logs / f"{name}.log")

    def _collect(self) -> None:
        """Run `rollbook gc` now and then. The run does not depend on it, so a failure is only mentioned."""
        log, seconds = self._folder.logs / "gc.log", self._config.retention.every_seconds
        if self._collector and (code := self._collector.exit_code()) is not None:
            self._collector.kill()
            self._collector, self._collected = None, time.monotonic()
            if code:
                self._progress.note(f"gc failed: {logs.last_words(last_lines(log))}")
        if seconds and not self._collector and time.monotonic() - self._collected > seconds:
            self._collector = self._launch(Job("gc", "gc"), log)

    def _check_silence(self) -> None:
        now, coordinator = time.monotonic(), self._roles[COORDINATOR]
        seconds = self._config.supervisor.silence_seconds
        if coordinator.heard and now - coordinator.heard > seconds:
            self._restart(coordinator, -signal.SIGKILL, f"it has not answered for {seconds:g} s")
        for name, role in self._roles.items():
            if (need := role.process.unplaced()) and not role.mentioned and now - role.started > _UNPLACED_SECONDS:
                self._progress.note(f"{name} is waiting for {need}")
                role.mentioned = True

    def _restart(self, role: Role, code: int, cause: str) -> None:
        name = role.job.name
        role.process.kill()
        role.restarts, role.crashes = role.restarts + 1, role.crashes + (code > 0)
        if code == EXIT_CODE:
            self._give_up(role, f"{name}: {cause}")
        elif role.crashes >= _MAX_CRASHES or role.restarts > self._config.supervisor.max_restarts:
            self._give_up(role, f"{name} died {role.restarts} times in a row: {cause} (see {role.log})")
        else:
            self._progress.note(f"Restarting {name}: {cause}")
            role.start()

    def _give_up(self, role: Role, reason: str) -> None:
        """The run can spare an engine, if it has another."""
        engines = [other for other in self._roles.values() if other.job.command == "engine"]
        if role not in engines or len(engines) == 1:
            raise RollbookError(reason)
        self._given_up.add(self._roles.pop(role.job.name).job.name)
        self._progress.note(f"Going on without {role.job.name}. {reason}")

    def _stop(self) -> None:
        """The producer relays what the others hand in, and the coordinator goes last. Two signals cut this short."""
        if self._signals:
            self._progress.note("Stopping: saving partials and a checkpoint. Press Ctrl-C again to stop at once")
        roles = [*self._roles.values(), *self._leaving]
        waves = {"producer": int(bool(self._config.kafka.brokers)), COORDINATOR: 2}
        try:
            for wave in range(3):
                processes = [role.process for role in roles if waves.get(role.job.name, 0) == wave]
                for process in processes:
                    process.ask_to_stop()
                deadline = time.monotonic() + self._config.supervisor.stop_seconds
                while None in [process.exit_code() for process in processes] and not self._must_hurry(deadline):
                    time.sleep(0.02)
        finally:
            for process in filter(None, [*(role.process for role in roles), self._collector]):
                process.kill()

    def _must_hurry(self, deadline: float) -> bool:
        gone = self._roles[COORDINATOR].process.exit_code() is not None
        return gone or time.monotonic() > deadline or len(self._signals) > 1


@contextmanager
def _noted_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

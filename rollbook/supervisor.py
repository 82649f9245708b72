"""Runs the roles as processes until the run ends, and starts again any that dies."""

import asyncio
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollbook import connections
from rollbook.display import Progress
from rollbook.infra.processes import Child, last_lines
from rollbook.pipeline import checkpoints
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.roles import STOP_SIGNALS
from rollbook.schemas.config import Config, SupervisorConfig
from rollbook.schemas.errors import EXIT_CODE, RollbookError, UnavailableError
from rollbook.schemas.records import Status

_TICK_SECONDS = 0.1
_MAX_CRASHES = 3  # exceptions in a row; unlike a kill, the same one is likely to come again


class Role:
    def __init__(self, name: str, arguments: list[str], log: Path) -> None:
        self.name, self._arguments, self.log = name, arguments, log
        self.restarts = self.crashes = 0  # since the run last got on
        self.child = self.start()

    def start(self) -> Child:
        with self.log.open("ab") as output:
            self.child = Child(["rollbook", *self._arguments], output=output)
        return self.child

    def last_words(self) -> str:
        lines = last_lines(self.log)
        said = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return (said if self.child.exit_code() == EXIT_CODE and said else lines or ["it said nothing"])[-1]


class Watchdog:
    """Ends a run that is alive but gets nowhere."""

    def __init__(self, config: SupervisorConfig, status: Status) -> None:
        self._config = config
        self._accepted, self._failed = status.accepted, status.failed
        self._seen: object = None
        self._since = time.monotonic()

    def check(self, status: Status) -> None:
        if status.accepted > self._accepted:
            self._accepted, self._failed = status.accepted, status.failed
        if status.last_dead and status.failed - self._failed >= self._config.max_dead_in_a_row:
            raise RollbookError(
                f"{status.failed - self._failed} tasks in a row have died, the last because {status.last_dead.reason}. "
                "Once that is mended, `rollbook retry` gives them new attempts"
            )
        seen = (status.step, status.accepted, [report.doing for report in status.roles if report.role == "trainer"])
        if seen != self._seen or status.waiting_for.startswith("prompts"):
            self._seen, self._since = seen, time.monotonic()
        if time.monotonic() - self._since > self._config.stall_seconds:
            raise RollbookError(f"the run has waited {self._config.stall_seconds:g} s for {status.waiting_for}")


def supervise(folder: RunFolder, config: Config, progress: Progress) -> int | None:
    """Returns the signal that stopped the run, if one did. The caller holds the run's `train` claim."""
    with _noted_signals() as signals:
        asyncio.run(_Supervisor(folder, config, progress, signals).run())
    return signals[0] if signals else None


class _Supervisor:
    def __init__(self, folder: RunFolder, config: Config, progress: Progress, signals: list[int]) -> None:
        self._folder, self._config, self._progress, self._signals = folder, config, progress, signals
        self._roles: list[Role] = []

    async def run(self) -> None:
        status = await connections.status(self._folder)
        self._progress.begin(status)
        if self._finished(status):
            return
        self._folder.logs.mkdir(exist_ok=True)
        try:
            for name, command in self._commands().items():
                self._roles.append(Role(name, [*command, str(self._folder.path)], self._folder.logs / f"{name}.log"))
            async with connections.queue(self._folder, patience=0) as queue:
                await self._watch(queue, status)
        finally:
            self._stop()

    def _commands(self) -> dict[str, list[str]]:
        commands = {connections.COORDINATOR: ["serve"], "trainer": ["trainer"]} | _engine_commands(self._config)
        if self._config.prompts.path:
            commands["producer"] = ["produce"]
        workers = [f"rollout-{number + 1}" for number in range(self._config.rollout.workers)]
        return commands | {name: ["rollout", "--name", name] for name in workers}

    async def _watch(self, queue: Queue, status: Status) -> None:
        watchdog = Watchdog(self._config.supervisor, status)
        while not self._signals:
            ended = [role for role in self._roles if role.child.exit_code() is not None]
            before, starved = status, False
            with suppress(UnavailableError):  # the coordinator is starting, or is about to be restarted
                status = await queue.status()
                fresh = status.version and status.version.id > self._progress.shown
                self._progress.update(status, await queue.versions() if fresh else [])
                starved = bool(ended) and await queue.starved()
            if (status.step, status.accepted) != (before.step, before.accepted):
                for role in self._roles:
                    role.restarts = role.crashes = 0
            for role in ended:
                if role.name == "trainer" and (self._finished(status) or (starved and role.child.exit_code() == 0)):
                    return
                self._restart(role)
            watchdog.check(status)
            await asyncio.sleep(_TICK_SECONDS)

    def _finished(self, status: Status) -> bool:
        steps = self._config.train.steps
        return status.step >= steps and steps in checkpoints.steps(self._folder.store)

    def _restart(self, role: Role) -> None:
        code = role.child.exit_code() or 0
        role.child.kill()
        role.restarts, role.crashes = role.restarts + 1, role.crashes + (code > 0)
        cause = role.last_words() if code > 0 else f"it got {signal.Signals(-code).name}" if code else "it was stopped"
        if code == EXIT_CODE:
            self._give_up(role, f"{role.name}: {cause}")
        elif role.crashes >= _MAX_CRASHES or role.restarts > self._config.supervisor.max_restarts:
            self._give_up(role, f"{role.name} died {role.restarts} times in a row: {cause} (see {role.log})")
        else:
            self._progress.note(f"Restarting {role.name}: {cause}")
            role.start()

    def _give_up(self, role: Role, reason: str) -> None:
        """The run can spare an engine, if it has another."""
        engines = [other for other in self._roles if other.name in _engine_commands(self._config)]
        if role not in engines or len(engines) == 1:
            raise RollbookError(reason)
        self._roles.remove(role)
        self._progress.note(f"Going on without {role.name}. {reason}")

    def _stop(self) -> None:
        """The coordinator goes last, so that the others can hand in their work. A second signal cuts this short."""
        if self._signals:
            self._progress.note("Stopping: saving partials and a checkpoint. Press Ctrl-C again to stop at once")
        try:
            for roles in (self._roles[1:], self._roles[:1]):
                for role in roles:
                    role.child.ask_to_stop()
                deadline = time.monotonic() + self._config.supervisor.stop_seconds
                while any(role.child.exit_code() is None for role in roles) and not self._must_hurry(deadline):
                    time.sleep(0.02)
        finally:
            for role in self._roles:
                role.child.kill()

    def _must_hurry(self, deadline: float) -> bool:
        return time.monotonic() > deadline or len(self._signals) > 1 or self._roles[0].child.exit_code() is not None


def _engine_commands(config: Config) -> dict[str, list[str]]:
    count, gpus = config.own_engines(), config.engine.gpus
    shares = [gpus[len(gpus) * i // count : len(gpus) * (i + 1) // count] for i in range(count)]
    options = [[f"--gpu={gpu}" for gpu in share] for share in shares] + [[f"--url={url}"] for url in config.sglang.urls]
    return {f"engine-{n}": ["engine", "--name", f"engine-{n}", *own] for n, own in enumerate(options, 1)}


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

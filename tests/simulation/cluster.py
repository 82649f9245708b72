"""A run's roles, wired as `rollbook.roles` wires them, and a supervisor that restarts whichever ends."""

import asyncio
import errno
import itertools
import traceback
from pathlib import Path
from types import SimpleNamespace

from rollbook.consumers.rollout.worker import Worker
from rollbook.consumers.trainer.link import Connection, linked
from rollbook.consumers.trainer.loop import train
from rollbook.infra.store import FileStore
from rollbook.infra.tasks import race
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights.chain import Follower
from rollbook.producers.evaluation import supply
from rollbook.producers.producer import hand_in
from rollbook.schemas.errors import DamagedError, FencedError, UnavailableError
from rollbook.schemas.records import Prompt, pack_tokens
from tests.simulation.disk import ROOT, Disk
from tests.simulation.faults import Faults
from tests.simulation.models import Engine, Instalments, Judge
from tests.simulation.network import Network, RemoteQueue, SharedLog
from tests.simulation.oracle import Oracle, prompt_of
from tests.simulation.world import Process

_ROOT = Path(ROOT)


def _prompt(position):
    return Prompt(pack_tokens(prompt_of(f":{position}")))


class Cluster:
    def __init__(self, world, manifest):
        self.world, self.manifest, self.finished = world, manifest, False
        self.faults = faults = Faults(world, self)
        self.disk, self.log = Disk(world, faults), SharedLog(world, faults)
        self.oracle = Oracle(world, self.disk, self.log, manifest.config)
        self._network, self._engine = Network(world, faults, self.oracle), Engine(world, faults, self.oracle)
        self._judge = Judge(world, faults, filtered=world.random.choice([0, 0, 0.2]))
        self._work = Instalments if world.random.random() < 0.2 else None
        self.noisy = world.random.random() < 0.5
        self.processes, self._current, self._numbers = [], {}, itertools.count(1)
        self._mains = {
            "coordinator": self._coordinate,
            "producer": self._produce,
            "engine": self._follow,
            "worker": self._roll_out,
            "trainer": self._train,
        }
        self._start("coordinator")
        for seat in ("producer", "engine", "trainer", *(f"worker {n}" for n in range(manifest.config.rollout.workers))):
            world.after(0.01, self._start, seat)

    def store(self):
        return FileStore(_ROOT)

    def living(self):
        return [process for process in self.processes if not process.dead]

    def replace(self, process):
        """Start a successor, as for a host that is thought to be lost. The old process is left to find out."""
        seat = process.name.partition("#")[0]
        if self._current.get(seat) is process:
            del self._current[seat]
            self.world.after(self.world.random.random() * 0.05, self._start, seat)
            self.world.after(1.0, process.kill)

    def _start(self, seat):
        role = seat.partition(" ")[0]
        self._current[seat] = Process(self.world, role, f"{seat}#{next(self._numbers)}", self._mains[role], self._ended)
        self.processes.append(self._current[seat])

    def _ended(self, process, outcome):
        self.world.note(f"{process.name} ended: {outcome}")
        if isinstance(outcome, FencedError):
            self.faults.count(f"fenced {process.role}")
        if isinstance(outcome, BaseException) and not self._excuses(process, outcome):
            self.world.violate(f"{process.name} raised:\n{''.join(traceback.format_exception(outcome))}")
        if (process.role, outcome) == ("trainer", "done") and not process.stop.is_set():
            self.finished = self.world.over = True
        self.replace(process)

    def _excuses(self, process, error):
        """A role may end for want of space or of a coordinator, or since it has a rival."""
        if isinstance(error, FileNotFoundError):  # each trainer begins by sweeping away what others have half written
            return process.role == "trainer" and any(self.faults.fired[it] for it in ("replace", "freeze and replace"))
        return isinstance(error, FencedError | UnavailableError) or getattr(error, "errno", None) == errno.ENOSPC

    def _queue(self, process):
        return RemoteQueue(self._network, process, self.faults, self.oracle)

    async def _coordinate(self, process):
        policy, blocking = self.manifest.policy(), self.world.random.choice([0, 0, 0, 0.003])
        async with coordinate(self.log, self.store(), policy, process.loop.time, block_seconds=blocking) as coordinator:
            self._network.serve(process, coordinator)
            await race(process.stop.wait(), coordinator.watcher)

    async def _produce(self, process):
        queue, sets = self._queue(process), self.manifest.policy().evaluation.sets
        measuring = [supply(queue, {name: [_prompt(0)] for name in sets})] if sets else []
        await race(self._submit(process, queue), *measuring)

    async def _submit(self, process, queue):
        count = (await queue.source("prompts")).count
        while not process.stop.is_set():
            if wanted := await queue.demand(wait=1.0):
                count = await hand_in(queue, "prompts", count, [(_prompt(count + n), "") for n in range(wanted)])
            elif (await queue.status()).fates["dead"]:
                await queue.retry()

    async def _follow(self, process):
        queue, follower = self._queue(process), Follower(self.store())
        while not process.stop.is_set():
            if versions := await queue.versions(follower.version.id if follower.version else -1, 1.0):
                try:
                    follower.advance(versions)
                except DamagedError:  # the trainer has retired these files, so there is a newer version
                    if await queue.versions(versions[-1].id, 1.0):
                        continue
                    raise
                self.oracle.served(follower.version, follower.weights)
                if self._current.get("engine") is process:
                    self._engine.process, self._engine.version = process, follower.version

    async def _roll_out(self, process):
        reporter, queue, judge = Reporter(process.name.partition("#")[0]), self._queue(process), self._judge
        worker = Worker(reporter, self.manifest, queue, self.store(), self._engine, judge, str, judge, self._work)
        await worker.run(process.stop)

    async def _train(self, process):
        folder = SimpleNamespace(store=self.store(), model=None)

        def run():
            with linked(Connection(self._queue(process), process.loop), folder, self.manifest) as link:
                train(link, folder, self.manifest, None, stopped=process.stop.is_set)

        await asyncio.to_thread(run)

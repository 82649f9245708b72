"""One schedule: a small run under the faults that a seed chooses, then a power cut, the oracle and the audit."""

import builtins
import io
import logging
import os
import secrets
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from random import Random
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from rollbook.consumers.trainer import loop
from rollbook.pipeline import checkpoints, committer, snapshots
from rollbook.pipeline.audit import audit
from rollbook.pipeline.weights import workers
from rollbook.pipeline.weights.chain import Follower
from rollbook.schemas.errors import RollbookError
from tests.simulation import disk, models
from tests.simulation.cluster import Cluster
from tests.simulation.faults import CALM_AFTER_SECONDS
from tests.simulation.world import Executor, World
from tests.support.runs import manifest

_FINISH_SECONDS = 20.0  # once the faults have stopped
_STREAMS = ((io, "open"), (io, "FileIO"), (builtins, "open"))


class Outcome(NamedTuple):
    seed: int
    violations: list[str]
    fired: Counter
    struck: Counter
    trace: list

    def failure(self):
        return (
            f"seed {self.seed}: {self.violations[0]}\nTo see it again: python -m tests.simulation --trace {self.seed}"
        )


def _settings(random):
    staleness = random.choice([0, 1, 1, 2])
    return {
        "rollout.samples": 2,
        "rollout.max_new_tokens": 3,
        "rollout.workers": random.randint(1, 2),
        "rollout.concurrency": random.randint(1, 3),
        "rollout.retries": random.randint(0, 1),
        "rollout.save_seconds": random.choice([0.05, 0.2]),
        "rollout.timeout_seconds": 0.4,
        "train.steps": random.choice([1, 2, 2, 3]),
        "train.groups": random.choice([1, 1, 2]),
        "train.max_staleness": staleness,
        "train.drop_stale": bool(staleness) and random.random() < 0.3,
        "train.checkpoint_every": random.randint(1, 3),
        "train.keep_checkpoints": random.randint(1, 2),
        **({"evaluation.sets": ["held.jsonl"], "evaluation.every": 1} if random.random() < 0.1 else {}),
        "weights.anchor_every": random.choice([1, 2, 50]),
        "weights.keep": random.choice([1, 200]),
        "queue.max_attempts": random.choice([1, 2, 5]),
        "queue.max_pending": random.choice([2, 100]),
        "queue.lease_seconds": 0.2,
        "queue.progress_seconds": 1.0,
    }


class Simulator:
    def __init__(self):
        self.cluster = self.world = None

    def run(self, seed):
        random = Random(seed)
        self.world = world = World(random)
        self.cluster = cluster = Cluster(world, manifest(_settings(random)))
        with patch.object(committer, "SNAPSHOT_BYTES", random.choice([100, 1 << 20])):
            world.run(until=CALM_AFTER_SECONDS + _FINISH_SECONDS)
        for process in cluster.processes:
            process.reap()
        cluster.faults.calm()
        if cluster.finished and checkpoints.steps(cluster.store())[-1:] != [cluster.manifest.config.train.steps]:
            world.violate("the last step has no checkpoint")
        cluster.disk.lose_power()
        if not world.violations:
            self._judge()
        return Outcome(seed, world.violations, cluster.faults.fired, cluster.faults.struck, world.trace)

    def _judge(self):
        cluster, world, store = self.cluster, self.world, self.cluster.store()
        if not cluster.finished:
            world.violate(f"the run had not finished {_FINISH_SECONDS:g} s after the faults stopped")
        try:
            state, follower = snapshots.current(store, cluster.log), Follower(store)
            if state.ledger.versions:
                follower.advance(state.ledger.versions)
                cluster.oracle.served(follower.version, follower.weights)
            cluster.oracle.conclude(state.fates())
            for problem in audit(cluster.log, store, cluster.manifest).problems:
                world.violate(f"the audit says: {problem}")
        except RollbookError as error:
            world.violate(f"the run cannot be opened: {error}")


@contextmanager
def simulator():
    """While the block lasts, the product's clocks, random names and threads, and one folder's files, are ours."""
    it = Simulator()
    clock = SimpleNamespace(
        monotonic=lambda: it.world.monotonic(),
        perf_counter=lambda: it.world.monotonic(),
        time=lambda: it.world.time(),
        time_ns=lambda: int(it.world.time() * 1e9),
        sleep=lambda seconds: it.world.sleep(seconds),
    )
    stand_ins = [
        ("time", time, clock),
        ("secrets", secrets, SimpleNamespace(token_hex=lambda size: it.world.random.randbytes(size).hex())),
        ("ThreadPoolExecutor", ThreadPoolExecutor, lambda *a, **k: Executor(it.world.thread.process, *a, **k)),
    ]
    modules = [module for name, module in sys.modules.items() if name.startswith("rollbook.")]
    changes = [(m, name, ours) for m in modules for name, real, ours in stand_ins if vars(m).get(name) is real]
    changes += [(os, name, _diverted(it, getattr(os, name), name)) for name in disk.BY_PATH + disk.BY_DESCRIPTOR]
    changes += [(*place, _diverted(it, getattr(*place), "stream")) for place in _STREAMS]
    changes += [
        (workers, "share", lambda jobs, work, threads: work(jobs)),
        (committer, "TRUST_SECONDS", 0.1),
        (loop, "Learner", lambda *a: models.Learner(it.world, it.cluster.oracle, it.cluster.noisy, *a)),
        (loop, "loading", SimpleNamespace(read_source=models.first_weights)),
        (loop, "source", SimpleNamespace(find=lambda manifest: None)),
        (loop, "torch", SimpleNamespace(manual_seed=lambda seed: None)),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        yield it


def _diverted(it, real, name):
    def call(target, *arguments, **named):
        folder = named.get("dir_fd", named.get("src_dir_fd"))
        place = target if folder is None else folder
        if not (place >= disk.FIRST_DESCRIPTOR if isinstance(place, int) else str(place).startswith(disk.MOUNT)):
            return real(target, *arguments, **named)
        ours = it.cluster.disk
        if name in ("link", "replace", "rename"):
            arguments = [ours.path_of(arguments[0], named.get("dst_dir_fd"))]
        return getattr(ours, name)(target if isinstance(target, int) else ours.path_of(target, folder), *arguments)

    return call

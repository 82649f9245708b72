"""Which processes a run needs, and where each is started: on this host, or by Ray."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rollbook.connections import COORDINATOR, TOKEN
from rollbook.infra.processes import Child, Process, module
from rollbook.schemas.config import Config


class Job(NamedTuple):
    name: str
    command: str
    options: tuple[str, ...] = ()


Launch = Callable[[Job, Path], Process]  # given the file to add its output to


def jobs(config: Config, *, generating: bool) -> list[Job]:
    """A run that has inherited all its batches needs nothing that is `generating`."""
    found = [Job(COORDINATOR, "serve"), Job("trainer", "trainer")]
    if not generating:
        return found
    count, gpus = config.own_engines(), config.engine.gpus
    shares = [gpus[len(gpus) * i // count : len(gpus) * (i + 1) // count] for i in range(count)]
    options = [[f"--gpu={gpu}" for gpu in share] for share in shares]
    found += [Job(f"engine-{n}", "engine", ("--name", f"engine-{n}", *own)) for n, own in enumerate(options, 1)]
    for number, url in enumerate(config.sglang.urls, 1):
        found.append(Job(f"attached-{number}", "engine", ("--name", f"attached-{number}", f"--url={url}")))
    if config.prompts.path or config.kafka.brokers or config.evaluation.sets:
        found.append(Job("producer", "produce"))
    return found + [
        Job(f"rollout-{n}", "rollout", ("--name", f"rollout-{n}")) for n in range(1, config.rollout.workers + 1)
    ]


@contextmanager
def launcher(location: str, config: Config) -> Iterator[Launch]:
    def here(job: Job, log: Path, environment: dict[str, str] | None = None) -> Process:
        with log.open("ab") as output:
            return Child(
                module("rollbook", job.command, *job.options, location), output=output, environment=environment
            )

    if not config.ray.address:
        yield here
        return
    from rollbook.infra.ray.session import session

    with session(config.ray.address, sum(_cpus(config, job) for job in jobs(config, generating=True))):
        from rollbook.infra.ray.processes import RayProcess, cluster_gpus, own_address

        def placed(job: Job, log: Path) -> Process:
            if _stays(config, job):
                return here(job, log, {"ROLLBOOK_HOST": os.environ.get("ROLLBOOK_HOST") or own_address()})
            gpus = _gpus(config, job, cluster_gpus())
            shards = [f"--gpu={gpu}" for gpu in range(int(gpus))] if job.command == "engine" else []
            environment = {TOKEN: os.environ[TOKEN]} if TOKEN in os.environ else {}
            arguments = ["rollbook", job.command, *job.options, *shards, location]
            return RayProcess(arguments, environment, log, _cpus(config, job), gpus)

        yield placed


def _stays(config: Config, job: Job) -> bool:
    """Whether it needs this host's disk: for prompt files, for SQLite, or to share with an attached server."""
    return (
        job.command in ("produce", "gc")
        or job.name.startswith("attached-")
        or (job.command == "serve" and not config.kafka.brokers)
    )


def _cpus(config: Config, job: Job) -> float:
    ray = config.ray
    needs = {"serve": ray.coordinator_cpus, "rollout": ray.rollout_cpus, "engine": ray.engine_cpus}
    return (needs | {"trainer": ray.trainer_cpus}).get(job.command, 0)


def _gpus(config: Config, job: Job, in_cluster: float) -> float:
    """Unless it is told, each engine and the trainer get a GPU if there are any, or an equal share if too few."""
    if job.command not in ("engine", "trainer"):
        return 0
    engine = job.command == "engine"
    told = config.ray.engine_gpus if engine else config.ray.trainer_gpus
    if told is not None:
        return told
    if not in_cluster or (config.engine.device if engine else config.train.device) == "cpu":
        return 0
    if not engine and config.train.ranks > 1:
        return config.train.ranks
    return math.floor(1000 / math.ceil((config.own_engines() + config.train.ranks) / in_cluster)) / 1000

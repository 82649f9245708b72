"""Kills a run's processes one after another, waits each time for it to get on, and then examines what is left."""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from rollbook.drill import site, usage, witness
from rollbook.drill.crew import NAMES, Crew
from rollbook.drill.usage import Usage
from rollbook.drill.witness import Witness
from rollbook.pipeline.audit import audit
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.weights import delta, tensors
from rollbook.schemas.errors import RollbookError, describe
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Fate

ALL = "all at once"
STALL_SECONDS = 120.0
_PAUSE_SECONDS, _POLL_SECONDS = 1.6, 0.1
# In the second and the last third some roles are spared, so that each has a process that lives long.
_TARGETS = ((ALL, *NAMES), ("coordinator", "producer", "worker-2"), ("trainer", "engine", "worker-2"))


class Verdict(Struct):
    location: str
    kept: bool = False
    seconds: float = 0.0
    kills: dict[str, int] = {}
    steps: int = 0
    acknowledged: int = 0  # groups and versions, each of which was looked for in the journal
    submitted: int = 0
    fates: dict[Fate, int] = {}
    usage: list[Usage] = []
    problems: list[str] = []


def drill(place: str, settings: Mapping[str, Any], kills: int, *, keep: bool, say: Callable[[str], None]) -> Verdict:
    """The run is kept if it shows a problem."""
    folder, manifest = site.plan(place, settings)
    verdict, began = Verdict(folder.location, keep), time.monotonic()
    try:
        site.create(folder, manifest)
        say(f"Drilling in {folder.location}, with the journal on {'Kafka' if manifest.topics else 'SQLite'}")
        with tempfile.TemporaryFile("a+b") as file:
            seen = Witness(file)
            _harass(Crew(folder, seen), seen, kills, verdict, say)
            _examine(folder, manifest, seen, verdict)
    except BaseException:
        if not keep:
            with suppress(RollbookError, OSError):  # the first error says more
                site.remove(folder, manifest)
        raise
    verdict.kept, verdict.seconds = keep or bool(verdict.problems), round(time.monotonic() - began, 1)
    if not verdict.kept:
        site.remove(folder, manifest)
    return verdict


def _targets(kills: int) -> Iterator[str]:
    for third, names in enumerate(_TARGETS):
        chosen = [names[number % len(names)] for number in range((kills + 2 - third) // 3)]
        yield from random.sample(chosen, len(chosen))


def _harass(crew: Crew, seen: Witness, kills: int, verdict: Verdict, say: Callable[[str], None]) -> None:
    _load_kernels()
    done: Counter[str] = Counter()
    try:
        crew.start(NAMES)
        verdict.problems += _await_steps(crew, seen)
        for target in _targets(kills):
            if verdict.problems:
                break
            names = NAMES if target == ALL else [target]
            crew.kill(names)
            crew.start(names)
            done[target.partition("-")[0]] += 1
            say(f"kill {done.total()} of {kills}, at step {seen.step()}: {target}")
            verdict.problems += _await_steps(crew, seen)
    finally:
        crew.kill()
    verdict.kills, verdict.usage = dict(sorted(done.items())), usage.summarise(crew.lives)
    verdict.problems += [growth for it in verdict.usage if (growth := it.growth())]


def _await_steps(crew: Crew, seen: Witness) -> list[str]:
    """Wait for two steps, since one may have been under way, and then for a random moment."""
    wanted, deadline, until = seen.step() + 2, time.monotonic() + STALL_SECONDS, None
    while until is None or time.monotonic() < until:
        time.sleep(random.uniform(0, 2 * _POLL_SECONDS))
        crew.measure()
        if failures := list(crew.failures()):
            return failures
        if until is None and seen.step() >= wanted:
            until = time.monotonic() + random.uniform(0, _PAUSE_SECONDS)
        if until is None and time.monotonic() > deadline:
            return [f"the run stood at step {seen.step()} for {STALL_SECONDS:g} s"]
    return []


def _load_kernels() -> None:
    """Or else each new process would."""
    old = witness.first_weights()
    change = delta.encode(old, witness.learn(old, 1, ["task"]))
    delta.apply(tensors.copy(old), memoryview(b"".join(change.parts)), "a delta")


def _examine(folder: RunFolder, manifest: Manifest, seen: Witness, verdict: Verdict) -> None:
    verdict.steps, verdict.acknowledged = seen.step(), seen.count()
    try:
        with folder.log(manifest=manifest) as log:
            found = audit(log, folder.store, manifest)
            verdict.submitted, verdict.fates = found.submitted, found.fates
            verdict.problems += found.problems
            verdict.problems += seen.problems(log, folder.store)
    except RollbookError as error:
        verdict.problems.append(describe(error))

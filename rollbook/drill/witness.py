"""What the roles were told was safe. It is kept away from the storage under test, and held against it at the end."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from msgspec import Struct, json

from rollbook.infra.log import Log
from rollbook.infra.store import Store
from rollbook.pipeline import journal
from rollbook.pipeline.weights.chain import Follower
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas import events as e
from rollbook.schemas.records import Version

_WEIGHTS = 1 << 16


class Acknowledged(Struct, frozen=True):
    what: str
    step: int = 0


def accepted(task: str, lease: int) -> Acknowledged:
    return Acknowledged(f"task {task} was accepted under lease {lease}")


def published(version: Version) -> Acknowledged:
    return Acknowledged(f"version {version.id} was published with hash {version.hash}", version.step)


def first_weights() -> Weights:
    return {"weights": Tensor("U32", (_WEIGHTS,), np.zeros(4 * _WEIGHTS, np.uint8))}


def learn(weights: Weights, step: int, tasks: Sequence[str]) -> Weights:
    """Stands in for training. A batch that is left out, repeated or changed shows in all later weights."""
    values = weights["weights"].data.view(np.uint32).copy()
    values[step % _WEIGHTS] = values[0] = zlib.crc32(" ".join(tasks).encode(), int(values[0]))
    return {"weights": Tensor("U32", values.shape, values.view(np.uint8))}


class Witness:
    """Forked processes may all `note`. `file` is open for appending."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self._read, self._step = file.fileno(), 0, 0
        self._heard: set[str] = set()

    def note(self, fact: Acknowledged) -> None:
        os.write(self._descriptor, b"\n" + json.encode(fact) + b"\n")  # a kill may have cut the last line short

    def step(self) -> int:
        """The newest that was published."""
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._read, self._read)
        lines, newline, _ = data.rpartition(b"\n")
        self._read += len(lines + newline)
        for fact in (json.decode(line, type=Acknowledged) for line in lines.splitlines() if line.endswith(b"}")):
            self._heard.add(fact.what)
            self._step = max(self._step, fact.step)
        return self._step

    def count(self) -> int:
        self.step()
        return len(self._heard)

    def problems(self, log: Log, store: Store) -> Iterator[str]:
        self.step()
        missing, batches, versions = set(self._heard), [], []
        for event in journal.events(log):
            if isinstance(event, e.Accepted):
                missing.discard(accepted(event.result.group.task, event.result.lease).what)
            elif isinstance(event, e.Batched):
                batches.append([group.task for group in event.groups])
            elif isinstance(event, e.Published):
                missing.discard(published(event.version).what)
                versions.append(event.version)
        yield from (f"{fact}, and the journal has lost that" for fact in sorted(missing))
        if versions:
            expected, follower = first_weights(), Follower(store)
            for step, tasks in enumerate(batches[: versions[-1].step], 1):
                expected = learn(expected, step, tasks)
            follower.advance(versions)
            if not np.array_equal(follower.weights["weights"].data, expected["weights"].data):
                yield "the last weights are not those that training once on each recorded batch gives"

"""What a worker asks of a way of making a task's samples."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from rollbook.consumers.rollout.generation import Generator
from rollbook.schemas.records import Lease, Sampling
from rollbook.schemas.samples import Group, Sample


class Part(NamedTuple):
    """Of a partial. It replaces the saved part of that number, and those after."""

    number: int
    group: Group


class Assignment(Struct, frozen=True):
    lease: Lease
    sampling: Sampling
    seed: int  # the run's
    saved: list[Group]  # the parts of its partial
    generator: Generator
    alive: Callable[[], None]  # says that the work is getting on
    save: Callable[[], asyncio.Event]  # which is set once all that is unsaved now is durable

    def group(self, samples: list[Sample]) -> Group:
        prompt = self.lease.prompt
        tokens = np.frombuffer(prompt.packed_tokens, "<i4")
        return Group(self.lease.claim.task, tokens, samples, prompt.content, prompt.label, prompt.metadata)


class Work(Protocol):
    async def finish(self) -> Group:
        """The group, not yet scored. Raises `TaskError` or `OutageError`."""

    def take_unsaved(self) -> Part | None:
        """What must be stored so that another worker need not make it again. The caller will store it."""

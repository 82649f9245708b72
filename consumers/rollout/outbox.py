"""Publishes finished groups. Those that finish while one pack is being written share the next."""

import asyncio
import logging

from rollbook.infra.store import Store
from rollbook.pipeline import packs
from rollbook.pipeline.queue import Queue
from rollbook.schemas.records import Claim, Result
from rollbook.schemas.samples import Group

logger = logging.getLogger(__name__)


class Outbox:
    def __init__(self, queue: Queue, store: Store) -> None:
        self._queue, self._store = queue, store
        self._waiting: list[tuple[Claim, Group, str | None]] = []
        self._sent = asyncio.Event()  # set once those now waiting are committed
        self._last: asyncio.Event | None = None
        self._work = asyncio.Event()

    async def send(self, claim: Claim, group: Group, filtered: str | None) -> None:
        """The group is sent even if this call is cancelled."""
        self._waiting.append((claim, group, filtered))
        self._last = self._sent
        self._work.set()
        await self._sent.wait()

    async def drain(self) -> None:
        if self._last:
            await self._last.wait()

    async def run(self) -> None:
        while await self._work.wait():
            self._work.clear()
            waiting, sent, self._waiting, self._sent = self._waiting, self._sent, [], asyncio.Event()
            refs = await asyncio.to_thread(packs.write, self._store, [group for _, group, _ in waiting])
            results = [
                Result(claim.number, ref, why, [samples[-1].reward for samples in group.rollouts()])
                for (claim, group, why), ref in zip(waiting, refs, strict=True)
            ]
            for result, receipt in zip(results, await self._queue.complete(results), strict=True):
                if receipt is None:
                    logger.warning("task %s was finished after its lease had ended", result.group.task)
            sent.set()

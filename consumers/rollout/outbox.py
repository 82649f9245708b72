"""Stores finished groups and partials, and then tells the coordinator. Those that are ready together share a pack."""

import asyncio
import logging

from rollbook.consumers.rollout.work import Work
from rollbook.infra.store import Store
from rollbook.infra.tasks import Batcher, race
from rollbook.pipeline import packs
from rollbook.pipeline.queue import Queue
from rollbook.schemas.records import Claim, Result
from rollbook.schemas.samples import Group

logger = logging.getLogger(__name__)


class Outbox:
    def __init__(self, queue: Queue, store: Store) -> None:
        self._queue, self._store = queue, store
        self.finished = Batcher(self._complete)  # each with the reason that it is filtered, if it is
        self.unfinished = Batcher(self._save)

    async def run(self) -> None:
        await race(self.finished.run(), self.unfinished.run())

    async def _complete(self, waiting: list[tuple[Claim, Group, str | None]]) -> None:
        refs = await asyncio.to_thread(packs.write, self._store, [group for _, group, _ in waiting])
        results = [packs.result(claim, group, ref, why) for (claim, group, why), ref in zip(waiting, refs, strict=True)]
        for result, receipt in zip(results, await self._queue.complete(results), strict=True):
            if receipt is None:
                logger.warning("task %s was finished after its lease had ended", result.group.task)

    async def _save(self, waiting: list[tuple[Claim, Work]]) -> None:
        if parts := {claim: part for claim, work in dict(waiting).items() if (part := work.take_unsaved())}:
            groups = [part.group for part in parts.values()]
            refs = await asyncio.to_thread(packs.write, self._store, groups, finished=False)
            pairs = zip(parts.items(), refs, strict=True)
            await self._queue.save([Result(claim.number, ref, part=part.number) for (claim, part), ref in pairs])

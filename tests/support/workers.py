"""A real worker and a real coordinator in one process."""

import asyncio
from contextlib import asynccontextmanager

from rollbook.consumers.rollout.worker import Worker
from rollbook.pipeline import packs
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.records import Cursor, Policy
from tests.support.fakes import FakeEngine, FakeScorer, MemoryLog
from tests.support.queues import fates, prompts, until, version
from tests.support.runs import manifest, running


class Rig:
    def __init__(self, store):
        self.store, self.log, self.engine, self.scorer = store, MemoryLog(), FakeEngine(), FakeScorer()
        self.selector = None

    @asynccontextmanager
    async def coordinator(self, tasks, **policy):
        async with coordinate(self.log, self.store, Policy(**policy)) as self.queue:
            await self.queue.join_trainer("t")
            await self.queue.publish("t", version(0))
            await self.queue.submit("s", 0, prompts(tasks))
            yield self.queue

    def worker(self, name="w", **rollout):
        """Leaving the block kills it; setting `self.stop` stops it cleanly."""
        settings = {f"rollout.{key}": value for key, value in ({"samples": 2, "max_new_tokens": 5} | rollout).items()}
        self.reporter, self.stop = Reporter(name), asyncio.Event()
        described = manifest(settings | {"queue.lease_seconds": 0.2})
        worker = Worker(self.reporter, described, self.queue, self.store, self.engine, self.scorer, str, self.selector)
        return running(worker.run(self.stop))

    async def reaches(self, **expected):
        async def reached():
            return expected.items() <= (await fates(self.queue)).items()

        await until(reached)

    async def groups(self):
        return packs.read(self.store, (await self.queue.read(Cursor(), 1000)).groups)

    def hang_at(self, position):
        """Make the engine fall silent once a sample has that many tokens."""
        hung = asyncio.Event()

        async def hook(request, index, at):
            if at == position and request.prompt != [0]:
                hung.set()
                await asyncio.Future()

        self.engine.hook = hook
        return hung

    async def interrupt_at(self, position, **rollout):
        hung = self.hang_at(position)
        async with self.worker(**rollout) as task:
            await hung.wait()
            self.stop.set()
            await task
        self.engine.hook = None

"""Keeps the local engine on the newest version. Fetching and checking happen while it goes on generating."""

import asyncio

from rollbook.consumers.engines.local.server import LocalEngine
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights.chain import Follower
from rollbook.schemas.errors import DamagedError

_POLL_SECONDS = 5.0
_RETRY_SECONDS = 1.0


async def follow(queue: Queue, follower: Follower, engine: LocalEngine, reporter: Reporter) -> None:
    """Run until cancelled."""
    reporter.say("waiting for weights")
    while True:
        versions = await queue.versions(engine.version.id if engine.version else -1, _POLL_SECONDS)
        if not versions:
            continue
        newest = versions[-1]
        try:
            await asyncio.to_thread(follower.advance, versions)
        except DamagedError as error:
            reporter.say("out of service", str(error))
            engine.suspend(str(error))
            await queue.versions(newest.id, _RETRY_SECONDS)
            continue
        await engine.install(follower.weights, newest)
        reporter.say(f"serving version {newest.id}, hash {newest.hash}", version=newest.id)

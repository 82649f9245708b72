"""Keeps an engine on the newest version. Fetching and checking happen while it goes on generating."""

import asyncio
import logging
from typing import Protocol

from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights.chain import Follower
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import Version

_POLL_SECONDS = 5.0
_RETRY_SECONDS = 1.0
logger = logging.getLogger(__name__)


class Host(Protocol):
    async def install(self, weights: Weights, version: Version) -> None:
        """Serve a copy of these verified weights from the next token on."""

    async def suspend(self, reason: str) -> None:
        """Refuse all work until the next `install`."""


async def follow(queue: Queue, follower: Follower, host: Host, reporter: Reporter) -> None:
    """Run until cancelled."""
    installed = -1
    reporter.say("waiting for weights")
    while True:
        versions = await queue.versions(installed, _POLL_SECONDS)
        if not versions or versions[-1].id <= installed:
            continue
        newest = versions[-1]
        try:
            await asyncio.to_thread(follower.advance, versions)
        except DamagedError as error:
            reporter.say("out of service", str(error))
            await host.suspend(str(error))
            await queue.versions(newest.id, _RETRY_SECONDS)
            continue
        await host.install(follower.weights, newest)
        installed = newest.id
        reporter.say(f"serving version {newest.id}, hash {newest.hash}")

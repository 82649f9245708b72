"""The coordinator."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from rollbook import connections
from rollbook.daemon import Daemon, pages
from rollbook.infra.tasks import race
from rollbook.pipeline import metrics
from rollbook.pipeline.queue import Queue

logger = logging.getLogger(__name__)


def run(daemon: Daemon) -> None:
    folder = daemon.folder
    listener = daemon.listener._replace(port=daemon.listener.port or daemon.config.network.port)

    async def work(stop: asyncio.Event) -> None:
        await connections.check_unserved(folder)
        async with connections.own_coordinator(folder) as coordinator:

            async def ready() -> bool:
                return (await coordinator.status()).stage != "journal"

            async def figures() -> Iterable[Any]:
                return metrics.of_run(await coordinator.status(), coordinator.committer)

            async with connections.offer(folder, Queue, coordinator, listener, pages(ready, figures)) as address:
                logger.info("serving %s at %s", folder.location, address.url)
                advertising = connections.advertise(folder, address, exclusive=not daemon.manifest.topics)
                await race(stop.wait(), coordinator.watcher, advertising)

    daemon.run(work)

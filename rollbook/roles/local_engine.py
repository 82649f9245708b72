"""A local engine."""

import asyncio
from collections.abc import Sequence

from rollbook.consumers.engines.local.decoder import Decoder
from rollbook.consumers.engines.local.server import LocalEngine
from rollbook.consumers.engines.local.updater import follow
from rollbook.consumers.models.loading import claim_device
from rollbook.daemon import Daemon
from rollbook.infra.tasks import race
from rollbook.pipeline.weights.chain import Follower


def run(daemon: Daemon, gpus: Sequence[int]) -> None:
    folder, name, manifest, config = daemon.folder, daemon.name, daemon.manifest, daemon.config
    shared = config.train.max_staleness > 0 or config.own_engines() > 1
    device = claim_device(f"cuda:{gpus[0]}" if gpus else config.engine.device, config.engine.threads, shared=shared)

    async def work(stop: asyncio.Event) -> None:
        local = LocalEngine(Decoder(folder.model, config.engine, device), manifest.model)
        async with daemon.joined(stop.is_set, local) as (queue, reporter):
            await race(stop.wait(), local.run(), follow(queue, Follower(folder.store), local, reporter))

    with folder.claim(name):
        daemon.run(work)

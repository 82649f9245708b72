"""An engine in front of an SGLang server."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial

from rollbook.consumers.engines.sglang import client, launcher
from rollbook.consumers.engines.sglang.attendant import Attendant
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.daemon import Daemon
from rollbook.infra import locks
from rollbook.infra.tasks import race
from rollbook.pipeline.weights.mirror import Mirror


def run(daemon: Daemon, gpus: Sequence[int], url: str | None) -> None:
    folder, name, manifest, config = daemon.folder, daemon.name, daemon.manifest, daemon.config
    turn = partial(locks.turn, folder.live / "update.turn", config.sglang.hang_seconds)

    async def work(stop: asyncio.Event) -> None:
        gateway = Gateway(manifest.model, config.engine.max_samples)
        async with daemon.joined(stop.is_set, gateway) as (queue, reporter):
            attendant = Attendant(gateway, Stager(folder.store, mirror), config.sglang, reporter, turn)
            if url:
                keys = os.environ.get(client.API_KEY), os.environ.get(client.ADMIN_KEY)
                attending = attendant.attach(client.Address(url, *keys))
            else:
                log = folder.logs / f"{name}-sglang.log"
                attending = attendant.launch(partial(launcher.launch, config, mirror.folder, gpus, log))
            await race(stop.wait(), attendant.listen(queue), attending)

    with folder.claim(name), Mirror(folder.mirrors(config) / name) as mirror:
        folder.logs.mkdir(exist_ok=True)
        mirror.furnish(folder.model)
        daemon.run(work)

"""Each role as a process: the one place where the parts are wired together.

Imports stand inside the functions, so that a role loads only what it uses.
"""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal

from rollbook import connections
from rollbook.consumers.engines.engine import Member
from rollbook.infra import locks
from rollbook.infra.tasks import race
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.config import Config
from rollbook.schemas.errors import InputError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ENGINE_START_SECONDS = 60.0


def serve(folder: RunFolder) -> None:
    policy = folder.manifest().config.policy()

    async def work(stop: asyncio.Event) -> None:
        with folder.log(write=True) as log:
            async with (
                coordinate(log, folder.store, policy) as coordinator,
                connections.offer(folder, connections.COORDINATOR, Queue, coordinator),
            ):
                logging.getLogger(__name__).info("serving %s", folder.path)
                await race(stop.wait(), coordinator.watcher)

    _run(work)


def produce(folder: RunFolder) -> None:
    from rollbook.consumers.models.source import load_tokenizer
    from rollbook.producers import producer
    from rollbook.producers.files import PromptFile, fingerprint
    from rollbook.producers.intake import Intake

    manifest = folder.manifest()
    config = manifest.config
    if not config.prompts.path:
        raise InputError("config key prompts.path is not set, so there is nothing to produce")
    file, intake = PromptFile(Path(config.prompts.path)), Intake(load_tokenizer(folder.model), manifest)
    if fingerprint(Path(config.prompts.path)) != manifest.prompts_hash:
        raise InputError(f"config key prompts.path: {config.prompts.path} has changed since the run began")

    async def work(stop: asyncio.Event) -> None:
        async with _joined(folder, config, "producer") as (queue, reporter):
            reporter.say(f"reading {config.prompts.path}")
            await race(stop.wait(), producer.produce(queue, file, intake, config.prompts, config.seed))

    _run(work)


def rollout(folder: RunFolder, name: str) -> None:
    from rollbook.consumers.models.source import load_tokenizer
    from rollbook.consumers.rewards.pool import reward_pool
    from rollbook.consumers.rollout.worker import Worker

    manifest = folder.manifest()
    tokenizer = load_tokenizer(folder.model)

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True))

    async def work(stop: asyncio.Event) -> None:
        async with (
            _joined(folder, manifest.config, name) as (queue, reporter),
            reward_pool(manifest.config.reward) as scorer,
        ):
            engines = connections.engines(folder)

            async def roll_out() -> None:
                reporter.say("waiting for an engine to start")
                await race(stop.wait(), engines.joined.wait(), asyncio.sleep(_ENGINE_START_SECONDS))
                await Worker(reporter, manifest, queue, folder.store, engines, scorer, decode).run(stop)

            await race(roll_out(), engines.run())

    with folder.claim(name):
        _run(work)


def local_engine(folder: RunFolder, name: str, gpus: Sequence[int]) -> None:
    from rollbook.consumers.engines.local.decoder import Decoder
    from rollbook.consumers.engines.local.server import LocalEngine
    from rollbook.consumers.engines.local.updater import follow
    from rollbook.consumers.models.loading import claim_device
    from rollbook.pipeline.weights.chain import Follower

    manifest = folder.manifest()
    config = manifest.config
    shared = config.train.max_staleness > 0 or config.own_engines() > 1
    device = claim_device(f"cuda:{gpus[0]}" if gpus else config.engine.device, config.engine.threads, shared=shared)

    async def work(stop: asyncio.Event) -> None:
        local = LocalEngine(Decoder(folder.model, config.engine, device), manifest.model)
        async with _in_pool(folder, config, name, local) as (queue, reporter):
            await race(stop.wait(), local.run(), follow(queue, Follower(folder.store), local, reporter))

    with folder.claim(name):
        _run(work)


def sglang_engine(folder: RunFolder, name: str, gpus: Sequence[int], url: str | None) -> None:
    from rollbook.consumers.engines.sglang import client, launcher
    from rollbook.consumers.engines.sglang.attendant import Attendant
    from rollbook.consumers.engines.sglang.gateway import Gateway
    from rollbook.consumers.engines.sglang.staging import Stager
    from rollbook.pipeline.weights.mirror import Mirror

    manifest = folder.manifest()
    config = manifest.config
    turn = partial(locks.turn, folder.live / "update.turn", config.sglang.hang_seconds)

    async def work(stop: asyncio.Event) -> None:
        gateway = Gateway(manifest.model, config.engine.max_samples)
        async with _in_pool(folder, config, name, gateway) as (queue, reporter):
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
        _run(work)


def trainer(folder: RunFolder) -> None:
    from rollbook.consumers.trainer.link import Link
    from rollbook.consumers.trainer.loop import train

    manifest = folder.manifest()
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    with (
        folder.claim("trainer"),
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_joined(folder, manifest.config, "trainer")) as (queue, reporter),
    ):
        link = Link(queue, portal, folder.store, manifest.config)
        train(link, folder, manifest, partial(portal.call, reporter.say), stop.is_set)


@asynccontextmanager
async def _joined(folder: RunFolder, config: Config, role: str) -> AsyncIterator[tuple[Queue, Reporter]]:
    async with connections.queue(folder, config.queue.reconnect_seconds) as queue:
        reporter = Reporter(role)
        reporting = asyncio.create_task(reporter.run(queue))
        try:
            yield queue, reporter
        finally:
            reporting.cancel()
            await asyncio.gather(reporting, return_exceptions=True)


@asynccontextmanager
async def _in_pool(
    folder: RunFolder, config: Config, name: str, engine: Member
) -> AsyncIterator[tuple[Queue, Reporter]]:
    async with (
        _joined(folder, config, name) as joined,
        connections.offer(folder, f"{connections.ENGINES}/{name}", Member, engine),
    ):
        yield joined


def _run(work: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    async def main() -> None:
        stop = asyncio.Event()
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await work(stop)

    asyncio.run(main())

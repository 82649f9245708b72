"""A rollout worker."""

import asyncio
import gc
import resource
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

from rollbook import connections
from rollbook.consumers.models.source import run_tokenizer
from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rewards.selection import selector
from rollbook.consumers.rollout.work import Assignment, Work
from rollbook.consumers.rollout.worker import Worker
from rollbook.daemon import Daemon
from rollbook.infra.tasks import race
from rollbook.pipeline import texts

_ENGINE_START_SECONDS = 60.0
_YOUNG_OBJECTS = 50_000  # between collections; one request to the gateway makes more than the usual 700


def run(daemon: Daemon) -> None:
    folder, config = daemon.folder, daemon.config
    decode, episodes = _decode(daemon), _episodes(daemon)

    async def work(stop: asyncio.Event) -> None:
        async with (
            daemon.joined(stop.is_set) as (queue, reporter),
            reward_pool(config.reward, sandbox=config.sandbox, hidden=[folder.path]) as scorer,
            selector(config.selection, config.reward) as chooser,
            episodes as agents,
        ):
            engines = connections.engines(folder, queue)

            async def roll_out() -> None:
                reporter.say("waiting for an engine to start")
                await race(stop.wait(), engines.joined.wait(), asyncio.sleep(_ENGINE_START_SECONDS))
                worker = Worker(
                    reporter, daemon.manifest, queue, folder.store, engines, scorer, decode, chooser, agents
                )
                await worker.run(stop)

            await race(roll_out(), engines.run())

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS has a lower limit than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # an episode holds several files and sockets
    gc.freeze()  # or each full collection walks the libraries' objects, and holds up every turn
    gc.set_threshold(_YOUNG_OBJECTS)
    with folder.claim(daemon.name):
        daemon.run(work)


def _decode(daemon: Daemon) -> Callable[[list[int]], str]:
    if decoder := texts.decoder(daemon.folder.store):
        return decoder.text
    tokenizer = run_tokenizer(daemon.folder.model)  # one of the few with no tokenizer.json
    return lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=True))


def _episodes(daemon: Daemon) -> AbstractAsyncContextManager[Callable[[Assignment], Work] | None]:
    if not daemon.config.agent.drivers():
        return nullcontext()
    from rollbook.consumers.agents.assembly import episodes  # it imports transformers

    return episodes(daemon.manifest, run_tokenizer(daemon.folder.model), [daemon.folder.path])

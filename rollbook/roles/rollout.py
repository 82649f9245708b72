"""A rollout worker."""

import asyncio
import gc
import resource
from contextlib import nullcontext, suppress

from rollbook import connections
from rollbook.consumers.agents.assembly import episodes
from rollbook.consumers.models.source import load_tokenizer
from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rewards.selection import selector
from rollbook.consumers.rollout.worker import Worker
from rollbook.daemon import Daemon
from rollbook.infra.tasks import race

_ENGINE_START_SECONDS = 60.0


def run(daemon: Daemon) -> None:
    folder, config = daemon.folder, daemon.config
    tokenizer = load_tokenizer(folder.model)

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True))

    async def work(stop: asyncio.Event) -> None:
        async with (
            daemon.joined(stop.is_set) as (queue, reporter),
            reward_pool(config.reward, sandbox=config.sandbox, hidden=[folder.path]) as scorer,
            selector(config.selection, config.reward) as chooser,
            episodes(daemon.manifest, tokenizer, [folder.path]) if config.agent.drivers() else nullcontext() as agents,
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
    gc.freeze()  # or each full collection walks transformers' objects, and holds up every turn
    with folder.claim(daemon.name):
        daemon.run(work)

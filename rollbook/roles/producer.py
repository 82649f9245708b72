"""The producer, which also carries a run's Kafka topics in and out."""

import asyncio
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from rollbook.consumers.models.source import run_tokenizer
from rollbook.daemon import Daemon
from rollbook.infra.tasks import race
from rollbook.producers import evaluation, following, producer, sources
from rollbook.producers.intake import Intake
from rollbook.schemas.errors import InputError


def run(daemon: Daemon) -> None:
    folder, manifest, config = daemon.folder, daemon.manifest, daemon.config
    path = ", ".join(config.prompts.paths())
    if not path and not manifest.topics and not config.evaluation.sets:
        raise InputError("config key prompts.path is not set, so there is nothing to produce")
    if path and not config.prompts.follow and sources.fingerprint(config.prompts) != manifest.prompts_hash:
        raise InputError(f"config key prompts.path: {path} has changed since the run began")
    tokenizer = run_tokenizer(folder.model)
    intake, sets = Intake(tokenizer, manifest), evaluation.load(tokenizer, manifest)

    async def work(stop: asyncio.Event) -> None:
        async with daemon.joined(stop.is_set) as (queue, reporter):
            jobs: list[Awaitable[Any]] = [evaluation.supply(queue, sets)] if sets else []
            inputs = [path, manifest.topics and "Kafka", "the evaluation sets" if sets else None]
            reporter.say("reading " + " and ".join(filter(None, inputs)))
            if path and config.prompts.follow:
                jobs.append(following.follow(queue, Path(path), intake, reporter, config.prompts.prompt_key))
            elif path:
                opened = await asyncio.to_thread(sources.open_sources, config.prompts)
                jobs.append(producer.produce(queue, opened, intake, config.prompts, config.seed))
            if manifest.topics:
                from rollbook.consumers.relay import relay
                from rollbook.producers.topic import take_in

                await race(*jobs, take_in(queue, manifest, intake), relay(folder, manifest, stop))
            else:
                await race(*jobs, stop.wait())

    daemon.run(work)

"""Feeds prompts to the queue. A source's cursor is committed with its prompts, so none is skipped or repeated."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
import xxhash

from rollbook.infra.portions import portions
from rollbook.pipeline.queue import Queue
from rollbook.producers.intake import Intake
from rollbook.producers.mixing import mix
from rollbook.producers.sources import PromptSource
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.records import Prompt, task_id

FILE_SOURCE = "prompts"
FOLLOWED_PREFIX, TOPIC_PREFIX = "file-", "kafka-"  # of the source of each followed file, and of each partition
_POLL_SECONDS = 5.0
_REQUEST_BYTES = 4 << 20


async def produce(
    queue: Queue, sources: Sequence[PromptSource], intake: Intake, config: PromptsConfig, seed: int
) -> None:
    """Submit the rows of `prompts.path` as fast as the run can use them, until cancelled."""
    known = await queue.source(FILE_SOURCE)
    prompts = mix(sources, intake, known.cursor, seed if config.shuffle else None, config.epochs)
    count = known.count
    while True:
        wanted = await queue.demand(wait=_POLL_SECONDS)
        taken = await asyncio.to_thread(list, islice(prompts, wanted))
        count = await hand_in(queue, FILE_SOURCE, count, taken)
        if len(taken) < wanted:
            break
    while True:  # said again and again, since a restarted coordinator has forgotten it
        await queue.demand(exhausted=True, wait=1.0)


async def hand_in(queue: Queue, source: str, count: int, prompts: Sequence[tuple[Prompt, str]]) -> int:
    """Add prompts after a source's first `count`, each given with the cursor that follows it. Returns the new count.

    It waits for as long as the queue is full, and `status` says what holds that up.
    """
    for part in _requests([prompt for prompt, _ in prompts]):
        chosen, cursor = [prompt for prompt, _ in prompts[part]], prompts[part.stop - 1][1]
        while (await queue.submit(source, count, chosen, cursor, _POLL_SECONDS)).count < count + len(chosen):
            pass
        count += len(chosen)
    return count


async def submit(queue: Queue, source: str, prompts: Sequence[Prompt], wait: float) -> list[str]:
    """Make these the source's first prompts, and return their tasks. Repeating the call adds only what is missing."""
    hash, hashes = xxhash.xxh3_128(), [""]
    for prompt in prompts:
        hash.update(msgspec.msgpack.encode(prompt))
        hashes.append(hash.hexdigest())
    known = await queue.source(source)
    if known.count > len(prompts) or known.cursor != hashes[known.count]:
        raise InputError(f"source {source} already has {known.count} prompts, and these do not begin with them")
    for part in _requests(prompts, known.count):
        taken = await queue.submit(source, part.start, list(prompts[part]), hashes[part.stop], wait)
        if taken.count < part.stop:
            raise UnavailableError(
                f"the queue is full after {taken.count} of {len(prompts)} prompts; "
                f"raise queue.max_pending, or call again later with source={source!r} to add the rest"
            )
        if taken.count == part.stop and taken.cursor != hashes[part.stop]:
            raise InputError(f"another caller has submitted other prompts as source {source}")
    return [task_id(source, position) for position in range(len(prompts))]


def _requests(prompts: Sequence[Prompt], start: int = 0) -> Iterator[slice]:
    def size(prompt: Prompt) -> int:
        return 128 + len(prompt.packed_tokens) + len(prompt.content) + len(prompt.label) + len(prompt.metadata)

    return portions(prompts, size, _REQUEST_BYTES, start=start)

"""Takes a Kafka topic's records in as prompts, exactly once.

Each partition is a source, and its next offset is the cursor that the journal commits together with its prompts.
Nothing more is fetched while the queue is full.
"""

import asyncio
import codecs
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from rollbook.infra.kafka.clients import Fetcher, Record
from rollbook.infra.tasks import abandonable
from rollbook.pipeline.queue import Queue
from rollbook.producers.intake import Intake
from rollbook.producers.producer import TOPIC_PREFIX, hand_in
from rollbook.producers.rows import Row, parse_line
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Prompt

_POLL_SECONDS = 1.0
_LOOK_SECONDS = 5.0  # between looks for new partitions
_KEPT_BYTES = 16_384  # of a refused record, for its dead letter


async def take_in(queue: Queue, manifest: Manifest, intake: Intake) -> NoReturn:
    topic, config, clock = f"{manifest.topics}.prompts", manifest.config, asyncio.get_running_loop().time
    counts: dict[int, int] = {}
    offsets: dict[int, int] = {}
    looked = -_LOOK_SECONDS
    with closing(Fetcher(config.kafka, topic, config.queue.reconnect_seconds, wait_ms=250)) as fetcher:
        while True:
            if clock() - looked >= _LOOK_SECONDS:
                looked = clock()
                if not (partitions := await abandonable(fetcher.partitions)):
                    raise DamagedError(f"the topic {topic} is missing")
                for partition in set(partitions) - offsets.keys():
                    source = await queue.source(f"{TOPIC_PREFIX}{partition}")
                    counts[partition], offsets[partition] = source.count, int(source.cursor or 0)
            for partition, prompts in (await abandonable(_next, fetcher, topic, offsets, intake)).items():
                counts[partition] = await hand_in(queue, f"{TOPIC_PREFIX}{partition}", counts[partition], prompts)
                offsets[partition] = int(prompts[-1][1])


def _next(fetcher: Fetcher, topic: str, offsets: dict[int, int], intake: Intake) -> dict[int, list[tuple[Prompt, str]]]:
    found = defaultdict(list)
    records = fetcher.fetch(offsets, _POLL_SECONDS)
    for record in records or ():
        found[record.partition].append((_prompt(record, topic, intake), str(record.offset + 1)))
    for partition, offset in offsets.items() if records is None else ():
        origin = f"{topic}/{partition}@{offset}"
        if offset > fetcher.end(partition):
            raise DamagedError(f"{origin} lies past the partition's end, so the topic was cut or made anew")
        if offset < (start := fetcher.start(partition)):
            reason = f"{origin}: Kafka deleted this record and the next {start - offset - 1} before they were taken"
            found[partition].append((Prompt(b"", origin=origin, refused=reason), str(start)))
    return found


def _prompt(record: Record, topic: str, intake: Intake) -> Prompt:
    read = partial(parse_line, record.value.removeprefix(codecs.BOM_UTF8))
    prompt = intake.prompt(Row(f"{topic}/{record.partition}@{record.offset}", read))
    if prompt.refused:
        return replace(
            prompt, content=msgspec.json.encode(record.value[:_KEPT_BYTES].decode(errors="replace")).decode()
        )
    return prompt

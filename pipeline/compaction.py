"""Moves settled groups from packs into tables, and drops the samples of old tables where that is asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from rollbook.infra.store import Store
from rollbook.pipeline import catalogue, moment, tables, texts
from rollbook.pipeline.accounts import Account
from rollbook.pipeline.catalogue import Entry
from rollbook.pipeline.moment import Moment
from rollbook.schemas.tables import OF_TASK, SCHEMA

TABLE_CHUNKS = 32


def due(now: Moment) -> list[Account]:
    """The groups up to the first whose fate may still change."""
    return list(takewhile(lambda account: account.settled, now.accounts.with_groups()))


def compact(now: Moment) -> Iterator[Entry]:
    """Each table as it comes to count. It raises `FileExistsError` if another process is at the same work."""
    chunks, decoder = list(moment.chunks(due(now))), texts.decoder(now.store)
    for start in range(0, len(chunks), TABLE_CHUNKS):
        entry = _write(now.store, chunks[start : start + TABLE_CHUNKS], decoder)
        catalogue.write(now.store, entry, new=True)
        yield entry


def drop_samples(store: Store, entry: Entry) -> Entry:
    """Put a table of its tasks in a table's place. The old file is left to be collected."""
    rows = tables.Table(store, entry).read(OF_TASK).filter(pc.field("sample_index") == 0)
    data = tables.serialise([rows], pa.schema(map(SCHEMA.field, OF_TASK), SCHEMA.metadata))
    name, footer, chunks = _put(store, tables.TASKS_FOLDER, entry.first, data)
    entry = replace(entry, file=name, size=len(data), footer_hash=footer, chunk_hashes=chunks, dropped=True)
    catalogue.write(store, entry, new=False)
    return entry


def _write(store: Store, chunks: Sequence[Sequence[Account]], decoder: texts.Decoder | None) -> Entry:
    parts = (moment.rows(store, chunk, SCHEMA.names) for chunk in chunks)
    data = tables.serialise((tables.without_texts(part, decoder) if decoder else part for part in parts), SCHEMA)
    accounts = [account for chunk in chunks for account in chunk]
    first, positions = accounts[0].sequence or 0, defaultdict(list)
    for source, _, position in (account.task.rpartition(":") for account in accounts):
        positions[source].append(int(position))
    name, footer, hashes = _put(store, tables.FOLDER, first, data)
    return Entry(
        first=first,
        end=first + len(accounts),
        file=name,
        size=len(data),
        footer_hash=footer,
        chunk_hashes=hashes,
        positions={source: (min(found), max(found)) for source, found in positions.items()},
        last_step=max(account.step or (account.group.since if account.group else 0) for account in accounts),
        tokenizer_hash=decoder.hash if decoder else None,
    )


def _put(store: Store, folder: str, first: int, data: memoryview) -> tuple[str, str, bytes]:
    footer, chunks = tables.hashes(data)
    store.put(name := f"{folder}/{first:012d}-{footer[:16]}.parquet", [data])
    return name, footer, chunks

"""Packs: immutable Arrow IPC files of groups. No group is read from a pack that does not match its hash."""

import secrets
import time
from collections.abc import Sequence
from itertools import groupby, zip_longest

import pyarrow as pa
import xxhash

from rollbook.infra.store import Store
from rollbook.schemas import samples
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.records import GroupRef
from rollbook.schemas.samples import Group


def write(store: Store, groups: Sequence[Group], *, finished: bool = True) -> list[GroupRef]:
    """Store the groups durably in one new pack."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, samples.SCHEMA) as writer:
        writer.write_batch(samples.to_arrow(groups, finished=finished))
    data = memoryview(sink.getvalue())
    name = f"{'packs' if finished else 'partials'}/{time.time_ns():x}-{secrets.token_hex(4)}.arrow"
    store.put(name, [data])
    hash = xxhash.xxh3_128_hexdigest(data)
    return [GroupRef(group.task, name, hash, row, group.tokens, group.since) for row, group in enumerate(groups)]


def read(store: Store, refs: Sequence[GroupRef]) -> list[Group]:
    return samples.from_arrow(gather(store, refs)) if refs else []


def gather(store: Store, refs: Sequence[GroupRef]) -> pa.RecordBatch:
    """The groups' rows, in the order asked for. Each pack is opened once, and a run of its rows is not copied."""
    opened = {key: load(store, *key) for key in dict.fromkeys((ref.pack, ref.hash) for ref in refs)}
    slices = []
    for (pack, hash, _), run in groupby(enumerate(refs), lambda at: (at[1].pack, at[1].hash, at[1].row - at[0])):
        rows = [ref.row for _, ref in run]
        slices.append(opened[pack, hash].slice(max(0, rows[0]), len(rows)))
    batch = slices[0] if len(slices) == 1 else pa.concat_batches(slices)
    for ref, task in zip_longest(refs, batch.column("task_id").to_pylist()):
        if ref.task != task:
            raise DamagedError(f"{ref.pack} does not hold task {ref.task} in row {ref.row}")
    return batch


def load(store: Store, name: str, hash: str) -> pa.RecordBatch:
    data = store.get(name)
    if xxhash.xxh3_128_hexdigest(data) != hash:
        raise DamagedError(f"{name} does not match its hash")
    reader = pa.ipc.open_file(pa.py_buffer(data))
    format = (reader.schema.metadata or {}).get(samples.FORMAT_KEY, b"none").decode()
    if format != samples.FORMAT:
        raise InputError(f"{name} has sample format {format}; upgrade Rollbook to read it")
    return reader.get_batch(0)

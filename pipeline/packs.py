"""Packs: immutable Arrow IPC files of groups. No group is read from a pack that does not match its hash."""

import secrets
import time
from collections.abc import Sequence
from itertools import groupby

import pyarrow as pa
import xxhash

from rollbook.infra.store import FileStore
from rollbook.schemas import samples
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.records import GroupRef
from rollbook.schemas.samples import Group


def write(store: FileStore, groups: Sequence[Group], *, finished: bool = True) -> list[GroupRef]:
    """Store the groups durably in one new pack."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, samples.SCHEMA) as writer:
        writer.write_batch(samples.to_arrow(groups, finished=finished))
    data = memoryview(sink.getvalue())
    name = f"{'packs' if finished else 'partials'}/{time.time_ns():x}-{secrets.token_hex(4)}.arrow"
    store.put(name, [data])
    hash = xxhash.xxh3_128_hexdigest(data)
    return [GroupRef(group.task, name, hash, row, group.tokens, group.since) for row, group in enumerate(groups)]


def read(store: FileStore, refs: Sequence[GroupRef]) -> list[Group]:
    """The groups, in the order asked for. Each pack is opened once."""
    found: dict[GroupRef, Group] = {}
    for (name, hash), same_pack in groupby(sorted(refs, key=lambda ref: ref.pack), lambda ref: (ref.pack, ref.hash)):
        groups = samples.from_arrow(load(store, name, hash))
        for ref in same_pack:
            if not 0 <= ref.row < len(groups) or groups[ref.row].task != ref.task:
                raise DamagedError(f"{name} does not hold task {ref.task} in row {ref.row}")
            found[ref] = groups[ref.row]
    return [found[ref] for ref in refs]


def load(store: FileStore, name: str, hash: str) -> pa.RecordBatch:
    data = store.get(name)
    if xxhash.xxh3_128_hexdigest(data) != hash:
        raise DamagedError(f"{name} does not match its hash")
    reader = pa.ipc.open_file(pa.py_buffer(data))
    format = (reader.schema.metadata or {}).get(samples.FORMAT_KEY, b"none").decode()
    if format != samples.FORMAT:
        raise InputError(f"{name} has sample format {format}; upgrade Rollbook to read it")
    return reader.get_batch(0)

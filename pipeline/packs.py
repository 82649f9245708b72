"""Packs: immutable Arrow IPC files of groups. No group is read from a pack that does not match its hash."""

import io
import secrets
import time
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

import pyarrow as pa
import xxhash

from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import catalogue
from rollbook.schemas import samples
from rollbook.schemas.errors import DamagedError, check_format
from rollbook.schemas.records import PARTIALS, Claim, GroupRef, Result
from rollbook.schemas.samples import Group

FOLDER = "packs"
_GATHER_BYTES = 1 << 16  # shorter buffers are copied together, and longer ones are written from where they lie


def write(store: Store, groups: Sequence[Group], *, finished: bool = True) -> list[GroupRef]:
    """Store the groups durably in one new pack."""
    name, hash = write_rows(store, samples.to_arrow(groups, finished=finished), FOLDER if finished else PARTIALS)
    return [GroupRef(group.task, name, hash, row, group.tokens, group.since) for row, group in enumerate(groups)]


def result(claim: Claim, group: Group, ref: GroupRef, filtered: str | None = None) -> Result:
    """What completes a task, once its group is written."""
    return Result(claim.number, ref, filtered, [samples[-1].reward for samples in group.rollouts()])


class _Parts(io.RawIOBase):
    """A file that keeps and hashes what is written to it, and copies none of it."""

    def __init__(self) -> None:
        self.parts: list[memoryview] = []
        self.hash = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, part: Any) -> int:
        self.parts.append(memoryview(part))
        self.hash.update(part)
        return len(part)


def write_rows(store: Store, rows: pa.RecordBatch, folder: str = FOLDER) -> tuple[str, str]:
    """The new pack's name and hash."""
    with (
        pa.BufferedOutputStream(pa.PythonFile(file := _Parts(), "w"), _GATHER_BYTES) as sink,
        pa.ipc.new_file(sink, samples.SCHEMA) as writer,
    ):
        writer.write_batch(rows)
    name = f"{folder}/{time.time_ns():x}-{secrets.token_hex(4)}.arrow"
    store.put(name, file.parts)
    return name, file.hash.hexdigest()


def read(store: Store, refs: Sequence[GroupRef]) -> list[Group]:
    return samples.from_arrow(gather(store, refs)) if refs else []


def gather(store: Store, refs: Sequence[GroupRef]) -> pa.RecordBatch:
    """The groups' rows, in the order asked for. Each pack is opened once, and a run of its rows is not copied."""
    opened, missing = {}, {}
    for key in dict.fromkeys((ref.pack, ref.hash) for ref in refs):
        try:
            opened[key] = load(store, *key)
        except MissingError as error:
            missing[key[0]] = error
    compacted = _from_tables(store, [ref for ref in refs if ref.pack in missing]) if missing else {}
    places = []
    for ref in refs:
        if ref.pack in missing and ref.task not in compacted:
            raise missing[ref.pack]
        places.append(compacted[ref.task] if ref.pack in missing else (opened[ref.pack, ref.hash], ref.row))
    slices = []
    for _, run in groupby(enumerate(places), lambda at: (id(at[1][0]), at[1][1] - at[0])):
        rows = [place for _, place in run]
        slices.append(rows[0][0].slice(max(0, rows[0][1]), len(rows)))
    batch = slices[0] if len(slices) == 1 else pa.concat_batches(slices)
    for ref, task in zip_longest(refs, batch.column("task_id").to_pylist()):
        if ref.task != task:
            raise DamagedError(f"{ref.pack} does not hold task {ref.task} in row {ref.row}")
    return batch


def _from_tables(store: Store, refs: Sequence[GroupRef]) -> dict[str, tuple[pa.RecordBatch, int]]:
    """A pack is deleted only once a table holds its groups, so whoever misses the one finds the other."""
    from rollbook.pipeline.tables import Table

    found: dict[str, tuple[pa.RecordBatch, int]] = {}
    for entry in catalogue.read(store):
        tasks = [ref.task for ref in refs if entry.may_hold(ref.task)]
        if tasks and (rows := Table(store, entry).groups(pa.array(tasks, pa.large_string()))):
            found |= {task: (rows, row) for row, task in enumerate(rows.column("task_id").to_pylist())}
    return found


def load(store: Store, name: str, hash: str) -> pa.RecordBatch:
    data = store.get(name)
    if xxhash.xxh3_128_hexdigest(data) != hash:
        raise DamagedError(f"{name} does not match its hash")
    try:
        reader = pa.ipc.open_file(pa.py_buffer(data))
    except (pa.ArrowInvalid, OSError) as error:
        raise DamagedError(f"{name} is not a pack: {error}") from None
    format = (reader.schema.metadata or {}).get(samples.FORMAT_KEY, b"none").decode()
    check_format(name, format, samples.FORMAT, "sample format")
    return reader.get_batch(0)

"""Packs: immutable Arrow IPC files of groups. No group is read from a pack that does not match its hash."""

import secrets
import time
from collections.abc import Sequence
from itertools import zip_longest

import pyarrow as pa
import xxhash

from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import catalogue
from rollbook.schemas import samples
from rollbook.schemas.errors import DamagedError, check_format
from rollbook.schemas.records import PARTIALS, Claim, GroupRef, Result
from rollbook.schemas.samples import ENVELOPE, Group

FOLDER = "packs"


def write(store: Store, groups: Sequence[Group], *, finished: bool = True) -> list[GroupRef]:
    """Store the groups durably in one new pack."""
    name, hash = _put(store, samples.encode(groups, finished=finished), FOLDER if finished else PARTIALS)
    return [GroupRef(group.task, name, hash, row, group.tokens, group.since) for row, group in enumerate(groups)]


def result(claim: Claim, group: Group, ref: GroupRef, filtered: str | None = None) -> Result:
    """What completes a task, once its group is written."""
    return Result(claim.number, ref, filtered, [samples[-1].reward for samples in group.rollouts()])


def write_rows(store: Store, rows: pa.RecordBatch) -> tuple[str, str]:
    """The new pack's name and hash."""
    return _put(store, ENVELOPE.from_batch(rows), FOLDER)


def read(store: Store, refs: Sequence[GroupRef]) -> list[Group]:
    groups = [group for run in _runs(store, refs) for group in samples.decode(*run)]
    _check_tasks(refs, [group.task for group in groups])
    return groups


def gather(store: Store, refs: Sequence[GroupRef]) -> pa.RecordBatch:
    """The groups' rows, in the order asked for. A run of one pack's rows is not copied."""
    slices = [ENVELOPE.batch(message).slice(start, stop - start) for message, start, stop in _runs(store, refs)]
    batch = slices[0] if len(slices) == 1 else pa.concat_batches(slices)
    _check_tasks(refs, batch.column("task_id").to_pylist())
    return batch


def load(store: Store, name: str, hash: str) -> memoryview:
    """A pack's IPC message."""
    data = store.get(name)
    if xxhash.xxh3_128_hexdigest(data) != hash:
        raise DamagedError(f"{name} does not match its hash")
    if message := ENVELOPE.message_in(data):
        return message
    reader = pa.ipc.open_file(pa.py_buffer(data))
    format = (reader.schema.metadata or {}).get(samples.FORMAT_KEY, b"none").decode()
    check_format(name, format, samples.FORMAT, "sample format")
    if not reader.schema.equals(samples.SCHEMA):
        raise DamagedError(f"{name} does not have the columns of sample format {format}")
    return ENVELOPE.from_batch(reader.get_batch(0))


def _put(store: Store, message: memoryview, folder: str) -> tuple[str, str]:
    parts, hash = ENVELOPE.file(message), xxhash.xxh3_128()
    for part in parts:
        hash.update(part)
    name = f"{folder}/{time.time_ns():x}-{secrets.token_hex(4)}.arrow"
    store.put(name, parts)
    return name, hash.hexdigest()


def _runs(store: Store, refs: Sequence[GroupRef]) -> list[tuple[memoryview, int, int]]:
    """Where the groups are: a message, a first row and an end for each run of them. Each pack is opened once."""
    opened, missing = {}, {}
    for key in dict.fromkeys([(ref.pack, ref.hash) for ref in refs]):
        try:
            opened[key] = load(store, *key)
        except MissingError as error:
            missing[key[0]] = error
    compacted = _from_tables(store, [ref for ref in refs if ref.pack in missing]) if missing else {}
    runs: list[tuple[memoryview, int, int]] = []
    for ref in refs:
        if ref.pack in missing and ref.task not in compacted:
            raise missing[ref.pack]
        message, row = compacted[ref.task] if ref.pack in missing else (opened[ref.pack, ref.hash], ref.row)
        if row < 0:
            raise _misplaced(ref)
        start = runs.pop()[1] if runs and runs[-1][0] is message and runs[-1][2] == row else row
        runs.append((message, start, row + 1))
    return runs


def _from_tables(store: Store, refs: Sequence[GroupRef]) -> dict[str, tuple[memoryview, int]]:
    """A pack is deleted only once a table holds its groups, so whoever misses the one finds the other."""
    from rollbook.pipeline.tables import Table

    found: dict[str, tuple[memoryview, int]] = {}
    for entry in catalogue.read(store):
        tasks = [ref.task for ref in refs if entry.may_hold(ref.task)]
        if tasks and (rows := Table(store, entry).groups(pa.array(tasks, pa.large_string()))):
            message = ENVELOPE.from_batch(rows)
            found |= {task: (message, row) for row, task in enumerate(rows.column("task_id").to_pylist())}
    return found


def _check_tasks(refs: Sequence[GroupRef], found: list[str]) -> None:
    for ref, task in zip_longest(refs, found):
        if ref.task != task:
            raise _misplaced(ref)


def _misplaced(ref: GroupRef) -> DamagedError:
    return DamagedError(f"{ref.pack} does not hold task {ref.task} in row {ref.row}")

"""Compacts a run and deletes what it no longer needs. It never writes to the journal, and a kill at any point is safe.

Files are listed before the journal is read. A pack can be accepted only under a lease that stood when it was written,
so a listed pack that the journal does not name, and that holds no leased task, never will be.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
from msgspec import msgpack

from rollbook.infra.log import Log
from rollbook.infra.store import File, MissingError, Store
from rollbook.pipeline import catalogue, checkpoints, compaction, moment, packs, scores, snapshots, tables
from rollbook.pipeline.moment import Moment
from rollbook.pipeline.weights import chain
from rollbook.schemas.config import Config
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import PARTIALS

_LISTED = (packs.FOLDER, PARTIALS, tables.FOLDER, tables.TASKS_FOLDER, chain.FOLDER, checkpoints.FOLDER)
_SWEPT = (*_LISTED, catalogue.FOLDER, snapshots.FOLDER, scores.FOLDER)
_STAGED_SECONDS = 3600.0  # a file that is still being written has been touched more lately


class Removal(NamedTuple):
    name: str
    size: int
    reason: str


class Collection(NamedTuple):
    compacted: int  # groups
    written: int  # bytes of new tables; 0 in a dry run
    removals: list[Removal]


def collect(store: Store, log: Log, config: Config, *, dry_run: bool = False) -> Collection:
    listed = {folder: store.files(folder) for folder in _LISTED}
    saved_steps = checkpoints.steps(store)
    now = moment.capture(store, log)
    if saved_steps and saved_steps[-1] > now.accounts.step:
        raise DamagedError(f"{log.name} was cut: it ends before the checkpoint of step {saved_steps[-1]}")
    due = compaction.due(now)
    replaced = {account.group.pack for account in due if account.group}
    compacted, written = len(due), 0
    if dry_run:
        now.accounts.forget(now.accounts.compacted + compacted)
    else:
        compacted, written = _compact(now, log)
    oldest = _oldest_version(now, config.weights.keep)
    surplus = set(checkpoints.surplus(store, config.train.keep_checkpoints))
    dropped = _to_drop(now, config.retention.sample_steps, saved_steps[-config.train.keep_checkpoints :])
    removals = [
        *_of_packs(now, listed[packs.FOLDER] + listed[PARTIALS], replaced, config.retention.orphan_seconds),
        *_of_tables(now, listed[tables.FOLDER] + listed[tables.TASKS_FOLDER]),
        *_of_versions(now, listed[chain.FOLDER], oldest),
        *(Removal(it.name, it.size, "old checkpoint") for it in listed[checkpoints.FOLDER] if it.name in surplus),
        *(Removal(entry.file, entry.size, "dropped samples") for entry in dropped),
    ]
    if not dry_run:
        chain.note_oldest(store, oldest)
        for entry in dropped:
            compaction.drop_samples(store, entry)
        for removal in removals:
            store.delete(removal.name)
        for folder in _SWEPT:
            store.sweep(folder, _STAGED_SECONDS)
    return Collection(compacted, written, removals)


def _compact(now: Moment, log: Log) -> tuple[int, int]:
    """Brings `now` up to date with the tables that it writes."""
    known = len(now.entries)
    with suppress(FileExistsError):
        for entry in compaction.compact(now):
            now.entries.append(entry)
    now.accounts.forget(catalogue.end(now.entries))
    if now.position.offset:
        snapshots.write(now.store, log, now.position, msgpack.encode(now.accounts), snapshots.ACCOUNTS)
    return sum(entry.end - entry.first for entry in now.entries[known:]), sum(it.size for it in now.entries[known:])


def _of_packs(now: Moment, files: list[File], replaced: set[str], orphan_seconds: float) -> Iterator[Removal]:
    accounts = now.accounts.tasks.values()
    named = {ref.pack for account in accounts for ref in (account.group, *account.partial) if ref}
    leased = {account.task for account in accounts if account.fate == "leased"}
    unfinished = {account.task for account in accounts if account.leases and account.sequence is None}
    for file in files:
        due = file.name in replaced or time.time() - file.modified >= orphan_seconds
        needing = leased if file.name.startswith(packs.FOLDER) else unfinished
        if due and file.name not in named and not (needing and needing.intersection(_tasks_in(now.store, file.name))):
            yield Removal(file.name, file.size, "compacted" if file.name in replaced else "orphan")


def _tasks_in(store: Store, name: str) -> list[str]:
    with suppress(MissingError, pa.ArrowException, KeyError):
        return list(pa.ipc.open_file(pa.py_buffer(store.get(name))).read_all()["task_id"].to_pylist())
    return []


def _of_tables(now: Moment, files: list[File]) -> Iterator[Removal]:
    """What a killed or outrun collection wrote. One that may yet come to count is left."""
    entries = {entry.first: entry for entry in now.entries}
    for file in files:
        folder, _, name = file.name.partition("/")
        entry = entries.get(int(name[:12])) if name[:12].isdecimal() else None
        if entry and entry.file != file.name and (entry.dropped or folder == tables.FOLDER):
            yield Removal(file.name, file.size, "orphan")


def _oldest_version(now: Moment, keep: int | None) -> int:
    versions = now.accounts.versions
    wanted = chain.oldest_kept([it.id for it in versions if it.anchor], len(versions) - 1, keep)
    return max(wanted, chain.oldest(now.store, versions))


def _of_versions(now: Moment, files: list[File], oldest: int) -> Iterator[Removal]:
    published = {version.id: version for version in now.accounts.versions}
    for file in files:
        if reason := chain.why_unwanted(file.name, oldest, published):
            yield Removal(file.name, file.size, reason)


def _to_drop(now: Moment, sample_steps: int | None, saved_steps: Sequence[int]) -> list[catalogue.Entry]:
    """A restarted trainer reads the batches after its checkpoint again, so those stay whatever is asked."""
    if not sample_steps or not saved_steps:
        return []
    last = min(now.accounts.step - sample_steps, saved_steps[0])
    return [entry for entry in now.entries if entry.last_step <= last and not entry.dropped]

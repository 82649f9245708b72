"""One moment of a run, live or not: its tables, and the accounts of all that is not in them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import msgpack

from rollbook.infra.log import Log
from rollbook.infra.portions import portions
from rollbook.infra.store import Store
from rollbook.pipeline import catalogue, journal, packs, snapshots
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.pipeline.catalogue import Entry
from rollbook.pipeline.tables import Table
from rollbook.schemas import tables
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import Position

CHUNK_TOKENS = 1 << 19
CHUNK_GROUPS = 2048


class Moment(NamedTuple):
    store: Store
    entries: list[Entry]
    accounts: Accounts
    position: Position

    def tables(self, start: int = 0) -> Iterator[Table]:
        """Those that still have their samples, from the one that holds the sequence `start`."""
        opened = (Table(self.store, entry) for entry in self.entries if entry.end > start and not entry.dropped)
        return (table for table in opened if not table.entry.dropped)

    def groups(self, start: int = 0) -> Iterator[tuple[list[int], pa.RecordBatch]]:
        """Sequences and pack rows of the accepted groups from `start` on, a chunk at a time."""
        for table in self.tables(start):
            for part in table.parts([*tables.PACKED, "sequence"]):
                if len(rows := part.filter(pc.field("sequence") >= start)):
                    yield pc.unique(rows["sequence"]).to_pylist(), tables.regroup(table.with_texts(rows))
        for chunk in chunks([it for it in self.accounts.with_groups() if (it.sequence or 0) >= start]):
            yield [it.sequence or 0 for it in chunk], packs.gather(self.store, [it.group for it in chunk if it.group])


def capture(store: Store, log: Log) -> Moment:
    """Each of the three is read no earlier than the one before, and so reaches at least as far."""
    snapshot = snapshots.read(store, snapshots.ACCOUNTS)
    entries = catalogue.read(store)
    accounts, position = Accounts(), journal.START
    if snapshot and snapshot.fits(log):
        accounts, position = msgpack.decode(snapshot.fold(), type=Accounts), snapshot.position
    if accounts.compacted > (end := catalogue.end(entries)):
        raise DamagedError(f"{catalogue.name_of(end)} is missing from {store.location}")
    snapshots.check_reach(store, log)
    accounts.forget(end)
    position = journal.fold(log, accounts.apply, position)
    if accounts.problems:
        raise DamagedError(f"{log.name} contradicts itself: {accounts.problems[0]}")
    if accounts.accepted < end or any((it.sequence or 0) < end for it in accounts.with_groups()[:1]):
        raise DamagedError(f"{log.name} was cut: the run's tables hold more than it does")
    return Moment(store, entries, accounts, position)


def chunks(accepted: Sequence[Account]) -> Iterator[Sequence[Account]]:
    parts = portions(accepted, lambda it: it.group.tokens if it.group else 0, CHUNK_TOKENS, most=CHUNK_GROUPS)
    return (accepted[part] for part in parts)


def fates(accounts: Sequence[Account]) -> pa.Table:
    columns = {name: [getattr(it, name) for it in accounts] for name in tables.FATE.names if name != "lag"}
    columns["lag"] = [it.step - 1 - it.group.since if it.step and it.group else None for it in accounts]
    return pa.table(columns, schema=tables.FATE)


def rows(store: Store, chunk: Sequence[Account], columns: Collection[str]) -> pa.Table:
    """The samples of accepted tasks in flat form."""
    return tables.flatten(packs.gather(store, [it.group for it in chunk if it.group]), fates(chunk), columns)

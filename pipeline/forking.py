"""Gives a new run the first steps of another: a journal of its own, and its own hold on the files that they share.

It inherits each group that had been trained, filtered or found stale when the fork step's weights were published.
Any other task that had been submitted by then is pending again, and nothing later is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

import pyarrow as pa
from msgspec.structs import replace

from rollbook.infra.log import Log
from rollbook.infra.store import MissingError, Store, names
from rollbook.pipeline import catalogue, checkpoints, journal, moment, packs, tallies
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.pipeline.folder import MODEL
from rollbook.pipeline.weights import chain
from rollbook.schemas import events as e
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.records import GroupRef, Version

Rescore = Callable[[Sequence[Account], pa.RecordBatch], pa.RecordBatch]


class Heritage:
    """What a run held at a step. It only ever reads the parent."""

    def __init__(self, store: Store, log: Log, step: int, published: Sequence[Version], inherited: bool) -> None:
        """If the parent itself `inherited` the step, it may have published it only after many later batches."""
        self._store, self._log, self.step, self._inherited = store, log, step, inherited
        self.last = next((version for version in reversed(published) if version.step == step), None)
        self._oldest = chain.oldest(store, published)
        self._accounts = Accounts()
        for event in self._past():
            self._accounts.apply(event)
        if self._accounts.problems:
            raise DamagedError(f"{log.name} contradicts itself: {self._accounts.problems[0]}")
        self.groups = [it for it in self._accounts.with_groups() if it.settled and (it.step or 0) <= step]
        self._moved: dict[str, GroupRef] = {}
        self._versions: Sequence[Version] = self._accounts.versions[:1]

    def share(self, target: Store, *, weights: bool, rescore: Rescore | None = None) -> None:
        """Without `weights`, the new run has only version 0, and trains every batch again."""
        for name in names(self._store, MODEL):
            target.adopt(self._store, name)
        saved = self._share_checkpoint(target) if weights else 0
        entries = catalogue.read(self._store)
        if lost := [
            entry.last_step for entry in entries if entry.dropped and entry.last_step > saved and saved < self.step
        ]:
            raise InputError(f"the samples up to step {max(lost)} were dropped under retention.sample_steps")
        if weights and self.last and self.last.id >= self._oldest:
            self._versions = self._accounts.versions
            chain.note_oldest(target, self._oldest)
        for version in self._versions:
            for name in version.files() if not 0 < version.id < self._oldest else ():
                target.adopt(self._store, name)
        rest = self.groups[0 if rescore else self._share_tables(target, entries) :]
        for chunk in moment.chunks(rest if rescore else self._share_packs(target, rest)):
            refs = [account.group for account in chunk if account.group]
            rows = packs.gather(self._store, refs)
            name, hash = packs.write_rows(target, rescore(chunk, rows) if rescore else rows)
            self._moved |= {ref.task: replace(ref, pack=name, hash=hash, row=row) for row, ref in enumerate(refs)}

    def events(self, withdraw: Callable[[str], str | None], rewind: Callable[[str], bool]) -> Iterator[e.Event]:
        """The new journal, once `share` has run. Pending tasks may be withdrawn, and sources rewound."""
        sequences = {account.task: sequence for sequence, account in enumerate(self.groups)}
        dead = {it.task for it in self._accounts.tasks.values() if it.fate == "dead"}
        kept = sequences.keys() | {task for task in dead if task.startswith(tallies.PREFIX)}  # part of a result
        closed = set(kept)
        for event in self._past():
            if isinstance(event, e.Withdrawn):
                closed.update(event.tasks)
            if rewritten := self._rewrite(event, sequences, kept):
                yield rewritten
        leaving: dict[str, list[str]] = {}
        for account in self._accounts.tasks.values():
            refused = account.fate == "dead" and not account.leases
            if account.task not in closed and not refused and (reason := withdraw(account.task)):
                leaving.setdefault(reason, []).append(account.task)
        yield from (e.Withdrawn(tasks, reason) for reason, tasks in leaving.items())
        yield from (e.Submitted(name, count, [], "") for name, count in self._accounts.counts.items() if rewind(name))

    def _past(self) -> Iterator[e.Event]:
        only_versions = self._inherited and not self.step
        for event in journal.events(self._log):
            if isinstance(event, e.Published) or not only_versions:
                yield event
            if isinstance(event, e.Published) and event.version == self.last:
                return
            if isinstance(event, e.Batched) and event.step == self.step:
                only_versions = self._inherited
                if not self.last:
                    return

    def _rewrite(self, event: e.Event, sequences: dict[str, int], kept: set[str]) -> e.Event | None:
        match event:
            case e.Configured() | e.Submitted() | e.Withdrawn():
                return event
            case e.Leased(claims=claims) if held := [claim for claim in claims if claim.task in kept]:
                return replace(event, claims=held)
            case e.Released(claim) | e.Died(claim) if claim.task in kept:
                return event
            case e.Retried(tasks) if revived := [task for task in tasks if task in kept]:
                return e.Retried(revived)
            case e.Accepted(result=result) if (task := result.group.task) in sequences:
                return e.Accepted(sequences[task], replace(result, group=self._moved.get(task, result.group)))
            case e.Dropped(task) if task in sequences:
                return event
            case e.Batched(step, groups) if step <= self.step:
                return e.Batched(step, [self._moved.get(group.task, group) for group in groups])
            case e.Published(version) if version.id < len(self._versions):
                return event
        return None

    def _share_checkpoint(self, target: Store) -> int:
        """The newest that is not after the fork point. Returns its step."""
        for step in reversed([step for step in checkpoints.steps(self._store) if step <= self.step]):
            for name in checkpoints.files(self._store, step):
                target.adopt(self._store, name)
            return step
        return 0

    def _share_tables(self, target: Store, entries: list[catalogue.Entry]) -> int:
        """Those whose groups are all inherited, under the same sequences. Returns how many groups they hold."""
        unbroken = sum(account.sequence == place for place, account in enumerate(self.groups))
        shared = list(takewhile(lambda entry: entry.end <= unbroken, entries))
        for entry in shared:
            target.adopt(self._store, entry.file)
            catalogue.write(target, entry, new=True)
        return catalogue.end(shared)

    def _share_packs(self, target: Store, accounts: Sequence[Account]) -> list[Account]:
        """Returns the tasks whose packs have been compacted away."""
        gone = set()
        for name in dict.fromkeys(account.group.pack for account in accounts if account.group):
            try:
                target.adopt(self._store, name)
            except MissingError:
                gone.add(name)
        return [account for account in accounts if account.group and account.group.pack in gone]

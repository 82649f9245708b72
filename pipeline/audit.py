"""Checks a run's journal, packs, tables, versions and checkpoints against each other. It writes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import xxhash
from msgspec import Struct

from rollbook.infra.log import Log
from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import catalogue, checkpoints, journal, moment, packs, scores, snapshots, tallies, texts
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.pipeline.catalogue import Entry
from rollbook.pipeline.tables import Table
from rollbook.pipeline.weights import chain, delta
from rollbook.schemas import tables
from rollbook.schemas.errors import DamagedError, RollbookError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Fate, Version
from rollbook.schemas.samples import Group, from_arrow


class Audit(Struct, frozen=True):
    submitted: int
    fates: dict[Fate, int]
    problems: list[str]


def audit(log: Log, store: Store, manifest: Manifest) -> Audit:
    # Read before the journal, which on a live run is then at least as far on as they are.
    saved_steps, accounts = checkpoints.steps(store), Accounts()
    entries: list[Entry] = []
    problems = _failure(lambda: entries.extend(catalogue.read(store)))
    problems += _failure(partial(_replay, log, store, accounts)) + accounts.problems
    problems += _failure(partial(snapshots.check_reach, store, log))
    check, accepted = _GroupCheck(accounts, manifest), accounts.with_groups()
    for entry in entries:
        if entry.end > len(accepted):
            problems.append(f"{log.name} was cut: it ends before the groups of {entry.file}")
        else:
            problems += _failure(partial(_check_table, store, entry, accepted[entry.first : entry.end], check))
    problems += _check_packs(store, accepted[catalogue.end(entries) :], check)
    problems += [
        f"there is a checkpoint of step {step}, but {log.name} ends at step {accounts.step}"
        for step in saved_steps
        if step > accounts.step
    ]
    problems += _check_passing_files(log, store, accounts, saved_steps)
    for name in scores.sets(store):
        problems += _failure(partial(sum, (len(frame) for frame in scores.frames(store, name))))
    return Audit(len(accounts.tasks), accounts.fates(), list(dict.fromkeys(problems)))


def _replay(log: Log, store: Store, accounts: Accounts) -> None:
    """Fill the accounts, and hold the coordinator's own counts against them."""
    state, start = snapshots.load(store, log)
    for entry in journal.read(log):
        for event in entry.events:
            accounts.apply(event)
            if entry.before.offset >= start.offset and not accounts.problems:
                state.apply(event)
    if not accounts.problems and (state.fates(), state.ledger.submitted) != (accounts.fates(), len(accounts.tasks)):
        raise DamagedError(f"the coordinator counts {state.fates()}, and the journal {accounts.fates()}")


class _GroupCheck:
    def __init__(self, accounts: Accounts, manifest: Manifest) -> None:
        self._steps = {version.id: version.step for version in accounts.versions}
        self._max_lag, self._samples = accounts.max_lag, manifest.config.rollout.samples
        self._inherited = manifest.origin.groups if manifest.origin else 0  # made under another run's settings
        self._trains = manifest.trains  # a plain queue has no say in how groups are sampled

    def fault(self, account: Account, group: Group | None) -> str | None:
        ref = account.group
        if not ref or not group or (group.task, group.tokens, group.since) != (ref.task, ref.tokens, ref.since):
            return "is not the group that the journal describes"
        if xxhash.xxh3_64_intdigest(group.prompt_tokens.data) != account.prompt_hash:
            return "has another prompt than was submitted"
        if account.step and not 0 <= account.step - 1 - group.since <= self._max_lag:
            return f"was trained at step {account.step} on tokens from step {group.since}"
        if (account.sequence or 0) < self._inherited or not self._trains:
            return None
        if account.task.startswith(tallies.PREFIX):
            versions = {span.version for sample in group.samples for span in sample.versions}
            if (len(versions), group.since) != (1, tallies.name_and_step(account.task.rpartition(":")[0])[1]):
                return "is of an evaluation, and has tokens of another version"
        if (count := len(group.rollouts())) != (account.samples or self._samples):
            return f"has {count} samples, not {account.samples or self._samples}"
        for sample in group.samples:
            for span in sample.versions:
                if self._steps.get(span.version) != span.step:
                    return f"has tokens of version {span.version} at step {span.step}, which was never published"
        return None


def _check_packs(store: Store, accepted: list[Account], check: _GroupCheck) -> Iterator[str]:
    by_pack = defaultdict(list)
    for account in accepted:
        assert account.group
        by_pack[account.group.pack, account.group.hash].append(account)
    missing: list[tuple[int, str]] = []
    for (name, hash), members in by_pack.items():
        try:
            groups = dict(enumerate(from_arrow(packs.load(store, name, hash))))
        except MissingError as error:
            missing.append((members[-1].sequence or 0, str(error)))
        except RollbookError as error:
            yield str(error)
        else:
            for account in members:
                if fault := check.fault(account, groups.get(account.group.row if account.group else -1)):
                    yield f"task {account.task} in {name} {fault}"
    compacted: list[Entry] = []  # by now, on a live run
    yield from _failure(lambda: compacted.extend(catalogue.read(store))) if missing else ()
    yield from (problem for sequence, problem in missing if sequence >= catalogue.end(compacted))


def _check_table(store: Store, entry: Entry, accepted: list[Account], check: _GroupCheck) -> None:
    table = Table(store, entry)
    entry, fates = table.entry, table.read(tables.OF_TASK)
    fates = fates.filter(fates["sample_index"].to_numpy() == 0)
    if fates["task_id"].to_pylist() != [it.task for it in accepted] or not fates.select(tables.FATE.names).equals(
        moment.fates(accepted)
    ):
        raise DamagedError(f"{entry.file} does not hold the tasks and fates that the journal describes")
    if not entry.dropped:
        if entry.tokenizer_hash:
            texts.decoder_with_hash(store, entry.tokenizer_hash)
        groups = (group for part in table.parts(tables.SCHEMA.names) for group in from_arrow(tables.regroup(part)))
        for account, group in zip(accepted, groups, strict=True):
            if fault := check.fault(account, group):
                raise DamagedError(f"task {account.task} in {entry.file} {fault}")


def _check_passing_files(log: Log, store: Store, accounts: Accounts, saved_steps: list[int]) -> list[str]:
    """Partials, versions and checkpoints. A live run deletes these, so a fault counts only if the file is still due."""
    partials = {(part.pack, part.hash) for account in accounts.tasks.values() for part in account.partial}
    bad_partials = {name: _failure(partial(packs.load, store, name, hash)) for name, hash in partials}
    bad_steps = {step: _failure(partial(checkpoints.verify, store, step)) for step in saved_steps}
    oldest = chain.oldest(store, accounts.versions)
    bad_versions = {
        version.id: _failure(partial(_check_version, store, before, version))
        for before, version in zip([None, *accounts.versions], accounts.versions, strict=False)
        if not 0 < version.id < oldest
    }
    if any(bad_partials.values()) or any(bad_versions.values()):
        try:
            state = snapshots.current(store, log)
        except (RollbookError, KeyError):  # the journal's own fault is already among the problems
            pass
        else:
            bad_partials = {name: found for name, found in bad_partials.items() if name in state.partial_packs}
            oldest = chain.oldest(store, state.ledger.versions)
    return [
        *(problem for found in bad_partials.values() for problem in found),
        *(problem for id, found in bad_versions.items() if not 0 < id < oldest for problem in found),
        *(problem for step in checkpoints.steps(store) for problem in bad_steps.get(step, ())),
    ]


def _check_version(store: Store, before: Version | None, version: Version) -> None:
    if version.anchor:
        chain.read_anchor(store, version)
    if version.delta:
        name = version.delta.name
        if not before or delta.ends(store.get(name), name) != (before.hash, version.hash):
            raise DamagedError(f"{name} does not lead from version {version.id - 1} to version {version.id}")


def _failure(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except RollbookError as error:
        return [str(error)]
    return []

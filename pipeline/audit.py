"""Checks a run's journal, packs, versions and checkpoints against each other. It writes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import xxhash
from msgspec import Struct

from rollbook.infra.log import Log
from rollbook.infra.store import Store
from rollbook.pipeline import checkpoints, journal, packs, snapshots
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.pipeline.weights import chain, delta
from rollbook.schemas.errors import DamagedError, RollbookError
from rollbook.schemas.records import Fate, Version
from rollbook.schemas.samples import Group, from_arrow


class Audit(Struct, frozen=True):
    submitted: int
    fates: dict[Fate, int]
    problems: list[str]


def audit(log: Log, store: Store, samples: int) -> Audit:
    """Audit a live or stopped run whose groups have `samples` samples."""
    # Read before the journal, which on a live run is then at least as far on as they are.
    saved_steps, reach = checkpoints.steps(store), snapshots.reach(store)
    accounts = Accounts()
    problems = _failure(partial(_replay, log, store, accounts)) + accounts.problems
    if reach > log.end():
        problems.append(f"the journal has {log.end()} records, but once had {reach}")
    problems += _check_packs(store, accounts, samples)
    problems += [
        f"there is a checkpoint of step {step}, but the journal ends at step {accounts.step}"
        for step in saved_steps
        if step > accounts.step
    ]
    problems += _check_passing_files(log, store, accounts, saved_steps)
    return Audit(len(accounts.tasks), accounts.fates(), problems)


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


def _check_packs(store: Store, accounts: Accounts, samples: int) -> Iterator[str]:
    by_pack = defaultdict(list)
    for account in accounts.accepted:
        assert account.group
        by_pack[account.group.pack, account.group.hash].append(account)
    steps = {version.id: version.step for version in accounts.versions}
    for (name, hash), members in by_pack.items():
        try:
            groups = dict(enumerate(from_arrow(packs.load(store, name, hash))))
        except RollbookError as error:
            yield str(error)
            continue
        for account in members:
            assert account.group
            fault = _group_fault(account, groups.get(account.group.row), samples, steps, accounts.max_lag)
            if fault:
                yield f"task {account.task} in {name} {fault}"


def _group_fault(
    account: Account, group: Group | None, samples: int, steps: dict[int, int], max_lag: float
) -> str | None:
    ref = account.group
    if not ref or not group or (group.task, group.tokens, group.since) != (ref.task, ref.tokens, ref.since):
        return "is not the group that the journal describes"
    if len(group.samples) != samples:
        return f"has {len(group.samples)} samples, not {samples}"
    if xxhash.xxh3_64_intdigest(group.prompt_tokens.data) != account.prompt_hash:
        return "has another prompt than was submitted"
    for sample in group.samples:
        for span in sample.versions:
            if steps.get(span.version) != span.step:
                return f"has tokens of version {span.version} at step {span.step}, which was never published"
    if account.step and not 0 <= account.step - 1 - group.since <= max_lag:
        return f"was trained at step {account.step} on tokens from step {group.since}"
    return None


def _check_passing_files(log: Log, store: Store, accounts: Accounts, saved_steps: list[int]) -> list[str]:
    """Partials, versions and checkpoints. A live run deletes these, so a fault counts only if the file is still due."""
    partials = {(a.group.pack, a.group.hash) for a in accounts.tasks.values() if a.group and a.sequence is None}
    bad_partials = {name: _failure(partial(packs.load, store, name, hash)) for name, hash in partials}
    bad_steps = {step: _failure(partial(checkpoints.read, store, step)) for step in saved_steps}
    oldest = accounts.versions[-1].oldest if accounts.versions else 0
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
            oldest = state.version.oldest if state.version else 0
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

"""The queue's decisions: pure functions from the state and a request to the events that should follow.

Staleness is bounded without discarding anything. A task is admitted only if a place is free in a batch that comes
soon enough for it, and a batch is recorded only if it leaves such a place for each task that is still out.
"""

from collections import Counter
from itertools import chain, islice

from msgspec.structs import replace

from rollbook.pipeline import evaluations, tallies
from rollbook.pipeline.state import State, Task
from rollbook.schemas import events as e
from rollbook.schemas.errors import FencedError, InputError
from rollbook.schemas.records import Claim, Cursor, Prompt, Result, Source, Version

NO_TRAINER = "the queue has no trainer"
_UNLIMITED = 2**62
_LOOKAHEAD = 256  # tasks that a producer keeps queued, at the least


def submit(state: State, source: str, start: int, prompts: list[Prompt], cursor: str) -> list[e.Event] | None:
    """None while the queue is full."""
    count = state.ledger.sources.get(source, Source()).count
    if not 0 <= start <= count:
        raise InputError(f"source {source} has submitted {count} prompts and cannot go on from {start}")
    if source.startswith(tallies.PREFIX) or any(prompt.evaluation is not None for prompt in prompts):
        raise InputError(f"only evaluation.sets may give evaluation tasks, or use a source named {tallies.PREFIX}…")
    check_prompts(prompts)
    if start + len(prompts) <= count:
        return []
    if state.pending >= state.ledger.policy.max_pending:
        return None
    return [e.Submitted(source, count, prompts[count - start :], cursor)]


def check_prompts(prompts: list[Prompt]) -> None:
    if any(not prompt.refused and (not prompt.packed_tokens or len(prompt.packed_tokens) % 4) for prompt in prompts):
        raise InputError("a prompt must hold at least one token, and four bytes for each")


def demand(state: State) -> int:
    """How many more tasks would be useful now. Nothing is asked for until half of those queued are gone."""
    policy = state.ledger.policy
    queued = min(policy.max_pending, max(_LOOKAHEAD, 2 * policy.groups * ((policy.max_staleness or 0) + 1)))
    needed = _places(state, policy.steps) - state.fresh.total()
    return max(0, min(queued - state.pending, needed)) if state.pending <= queued // 2 else 0


def admissible(state: State) -> int:
    """How many fresh tasks may start now."""
    if over_budget(state):
        return 0
    policy = state.ledger.policy
    places = _places(state, policy.steps)
    if policy.max_staleness is not None:
        if state.version is None:
            return 0
        places = min(places, _places(state, state.version.step + policy.max_staleness + 1))
    return max(0, places)


def over_budget(state: State) -> bool:
    """Whether so many groups were filtered that no more are generated for the next batch."""
    budget = state.ledger.policy.max_filtered
    return budget is not None and state.ledger.filtered >= budget


def _places(state: State, last_step: int | None) -> int:
    if last_step is None:
        return _UNLIMITED
    return (last_step - state.ledger.step) * state.ledger.policy.groups - state.admitted


def lease(state: State, worker: str, request: str, limit: int) -> list[e.Event]:
    """An evaluation comes first, since the trainer waits for it. Then tasks already begun, the oldest first.

    Fresh ones follow by priority, then as submitted.
    """
    if request in state.granted:
        return []
    measured = (task for key in sorted(state.evaluation_pending) for task in state.evaluation_pending[key].values())
    begun = (
        task
        for since in sorted(state.returned)
        for task in sorted(state.returned[since].values(), key=lambda task: not task.partial)
    )
    fresh = (task for priority in sorted(state.fresh, reverse=True) for task in state.fresh[priority].values())
    tasks = islice(chain(measured, begun, islice(fresh, admissible(state))), min(max(0, limit), _UNLIMITED))
    claims = [Claim(task.id, number) for number, task in enumerate(tasks, state.ledger.leases + 1)]
    return [e.Leased(worker, request, claims)] if claims else []


def save(state: State, partial: Result) -> list[e.Event]:
    task = state.holder(Claim(partial.group.task, partial.lease))
    if task is None or partial.part < 0:
        return []
    replaced = task.partial[partial.part :]
    # A new holder may start again, but a late copy of an earlier call must not replace what came after it.
    late = task.advanced and replaced and (len(replaced) > 1 or partial.group.tokens <= replaced[0].tokens)
    return [] if late or partial.part > len(task.partial) else [e.Saved(partial)]


def complete(state: State, result: Result) -> list[e.Event]:
    held = state.holder(Claim(result.group.task, result.lease))
    if held and held.is_evaluation:
        if not result.rewards:
            raise InputError(f"task {held.id} is of an evaluation, so its result must give each sample's reward")
        result = replace(result, filtered="evaluation of {} at step {}".format(*tallies.name_and_step(held.source)))
    elif not state.ledger.policy.trains and not result.filtered:
        result = replace(result, filtered=NO_TRAINER)
    return [e.Accepted(state.ledger.accepted, result)] if held else []


def release(state: State, claim: Claim, reason: str, *, failed: bool) -> list[e.Event]:
    task = state.holder(claim)
    if task is None:
        return []
    if failed and task.attempts + 1 >= state.ledger.policy.max_attempts:
        return [e.Died(claim, reason)]
    return [e.Released(claim, reason, failed)]


def retry(state: State, tasks: list[str] | None) -> list[e.Event]:
    dead = {**state.dead.get(0, {}), **state.dead.get(1, {})}
    chosen = list(dead) if tasks is None else [task for task in dict.fromkeys(tasks) if task in dead]
    return [e.Retried(chosen)] if chosen else []


def drop_stale(state: State) -> list[e.Event]:
    policy, step = state.ledger.policy, state.ledger.step
    if not policy.drop_stale or policy.max_staleness is None:
        return []
    return [
        e.Dropped(task, f"{step - since} steps old, and train.max_staleness is {policy.max_staleness}")
        for since, tasks in state.ready.items()
        if step - since > policy.max_staleness
        for task in tasks
    ]


def batch(state: State) -> list[e.Event]:
    """The next batch, if it can be recorded now."""
    size = state.ledger.policy.groups
    if state.ready.total() < size or evaluations.owed(state):
        return []
    tasks = list(islice((task for since in sorted(state.ready) for task in state.ready[since].values()), size))
    if _strands_older_tasks(state, tasks):
        return []
    tasks.sort(key=lambda task: task.number)  # so that the gradient does not depend on which finished first
    return [e.Batched(state.ledger.step + 1, [task.group for task in tasks if task.group])]


def _strands_older_tasks(state: State, chosen: list[Task]) -> bool:
    """Whether the batches after this one would have too few places for older tasks that are still out."""
    policy = state.ledger.policy
    if policy.max_staleness is None or policy.drop_stale:
        return False
    out = Counter({since: len(tasks) for since, tasks in state.leased.items()})
    out.update({since: len(tasks) for since, tasks in state.returned.items()})
    waiting = 0
    for since in sorted(out):
        if since >= (chosen[-1].since or 0):
            break  # these are no older than the batch's youngest group, so waiting for them gains nothing
        waiting += out[since]
        if waiting > (since + policy.max_staleness - state.ledger.step) * policy.groups:
            return True
    return False


def check_trainer(state: State, trainer: str) -> None:
    if trainer != state.ledger.trainer:
        raise FencedError("another trainer has taken over this run")


def publish(state: State, version: Version) -> list[e.Event] | None:
    """None while the newest version is being evaluated."""
    newest = state.version
    if newest and (version.id, version.hash) == (newest.id, newest.hash):
        return []
    expected = newest.id + 1 if newest else 0
    if version.id != expected:
        raise InputError(f"the next version is {expected}, not {version.id}: a version never changes")
    if not state.published_step <= version.step <= state.ledger.step:
        raise InputError(f"version {version.id} must be of a step from {state.published_step} to {state.ledger.step}")
    if not version.anchor and not (newest and version.delta):
        raise InputError(f"version {version.id} needs an anchor, or a delta from an earlier version")
    anchors = [kept.id for kept in [*state.ledger.versions, version] if kept.anchor]
    if not (newest.oldest if newest else 0) <= version.oldest <= anchors[-1]:
        raise InputError(f"version {version.id} cannot keep the versions from {version.oldest} on")
    return None if evaluations.pinned(state) else [e.Published(version)]


def save_cursor(state: State, name: str, cursor: Cursor) -> list[e.Event]:
    if not 0 <= cursor.count <= state.ledger.accepted:
        raise InputError(f"cursor {name} cannot stand at {cursor.count}: {state.ledger.accepted} groups are accepted")
    return [e.CursorSaved(name, cursor)] if cursor.count > state.ledger.cursors.get(name, Cursor()).count else []

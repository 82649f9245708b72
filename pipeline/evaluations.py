"""When a run is evaluated. Like the other rules, these are pure functions of the state.

Every token of an evaluation comes from one version, because that version stays the newest until the evaluation ends:
no further batch is recorded and no other version is published. Engines and workers therefore need to know nothing.
"""

import msgspec
from msgspec.structs import replace

from rollbook.pipeline import tallies
from rollbook.pipeline.state import State
from rollbook.schemas import events as e
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Evaluating, Prompt


def due(state: State, *, ending: bool = False) -> list[str]:
    """The sets yet to be submitted for the newest recorded step. `ending` says that no step can follow it."""
    ledger, schedule = state.ledger, state.ledger.policy.evaluation
    step = ledger.step
    wanted = ending or step in (0, ledger.policy.steps) or (schedule.every and step % schedule.every == 0)
    if not wanted or step < schedule.first:
        return []
    return [name for name in schedule.sets if ledger.evaluated.get(name, -1) < step]


def owed(state: State, *, ending: bool = False) -> bool:
    """Whether an evaluation must end before the run goes on."""
    return bool(_under_way(state) or due(state, ending=ending))


def _under_way(state: State) -> dict[str, tallies.Tally]:
    return {source: tally for source, tally in state.ledger.tallies.items() if tally.left}


def has_weights(state: State) -> bool:
    return state.version is not None and state.version.step == state.ledger.step


def pinned(state: State) -> bool:
    """Whether the newest version must stay the newest."""
    return has_weights(state) and owed(state)


def progress(state: State, *, ending: bool) -> list[Evaluating]:
    begun = [Evaluating(it.name, it.step, it.prompts, it.prompts - it.left) for it in _under_way(state).values()]
    return begun + [Evaluating(name, state.ledger.step) for name in due(state, ending=ending)]


def submit(state: State, name: str, step: int, prompts: list[Prompt], *, ending: bool) -> list[e.Event]:
    """A whole set is one event, so no crash leaves part of one. One that is not due, or no longer, is passed over."""
    if not prompts:
        raise InputError(f"evaluation set {name} has no prompts")
    if step != state.ledger.step or not has_weights(state) or name not in due(state, ending=ending):
        return []
    scoring = msgspec.json.encode(state.ledger.policy.evaluation.scoring).decode()
    return [e.Submitted(tallies.source_of(name, step), 0, [replace(it, evaluation=name) for it in prompts], scoring)]


def withdraw(state: State) -> list[e.Event]:
    """End the evaluations that were begun and that the policy no longer asks for."""
    schedule = state.ledger.policy.evaluation
    unwanted = {
        source
        for source, tally in _under_way(state).items()
        if tally.name not in schedule.sets or tally.step < schedule.first
    }
    if not unwanted:
        return []
    tasks = [task for task in state.ledger.tasks.values() if task.source in unwanted and task.fate != "dead"]
    reason = "evaluation withdrawn: the config no longer asks for it"
    released = [e.Released(task.claim, reason, False) for task in tasks if task.fate == "leased"]
    return [*released, e.Withdrawn([task.id for task in tasks], reason)]

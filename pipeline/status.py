"""The state in a few figures, with what the run is waiting for."""

from collections.abc import Sequence

from rollbook.pipeline import rules
from rollbook.pipeline.state import State
from rollbook.schemas.records import Report, Status


def summarise(state: State, *, live: bool, roles: Sequence[Report] = ()) -> Status:
    ledger = state.ledger
    return Status(
        live=live,
        step=state.published_step,
        steps=ledger.policy.steps,
        submitted=ledger.submitted,
        accepted=ledger.accepted,
        fates=state.fates(),
        failed=ledger.failed,
        version=state.version,
        waiting_for=_waiting_for(state, live),
        last_dead=ledger.last_dead,
        roles=list(roles),
    )


def _waiting_for(state: State, live: bool) -> str:
    ledger, policy = state.ledger, state.ledger.policy
    if policy.steps is not None and state.published_step >= policy.steps:
        return "nothing: the run is finished"
    if not live:
        return "`rollbook train`: the run is stopped"
    if state.version is None and policy.max_staleness is not None:
        return "the trainer to publish the first weights"
    if state.version and ledger.step > state.version.step:
        return f"the trainer to finish step {ledger.step}"
    if rules.batch(state):
        return f"the trainer to take the batch of step {ledger.step + 1}"
    ready = f"{state.ready.total()} of {policy.groups} groups ready"
    if state.leased:
        oldest = next(iter(state.leased[min(state.leased)].values()))
        return f"rollouts: {ready}, {state.leased.total()} leased, the oldest {oldest.id} on {oldest.worker}"
    if state.pending:
        return f"a rollout worker with a working engine: {ready}"
    return f"prompts: {ready}"

"""The state in a few figures, with what the run is waiting for."""

from rollbook.pipeline import rules
from rollbook.pipeline.state import State
from rollbook.schemas.records import Stage, Status


def summarise(state: State, *, live: bool) -> Status:
    ledger = state.ledger
    stage, waiting_for = _waiting_for(state, live)
    return Status(
        live=live,
        step=state.published_step,
        steps=ledger.policy.steps,
        submitted=ledger.submitted,
        accepted=ledger.accepted,
        fates=state.fates(),
        failed=ledger.failed,
        version=state.version,
        stage=stage,
        waiting_for=waiting_for,
        last_dead=ledger.last_dead,
        last_error=ledger.last_error,
    )


def _waiting_for(state: State, live: bool) -> tuple[Stage, str]:
    ledger, policy = state.ledger, state.ledger.policy
    if policy.steps is not None and state.published_step >= policy.steps:
        return "finished", "nothing: the run is finished"
    if not live:
        return "stopped", "`rollbook train`: the run is stopped"
    if state.version is None and policy.max_staleness is not None:
        return "training", "the trainer to publish the first weights"
    if state.version and ledger.step > state.version.step:
        return "training", f"the trainer to finish step {ledger.step}"
    if rules.batch(state):
        return "training", f"the trainer to take the batch of step {ledger.step + 1}"
    ready = f"{state.ready.total()} of {policy.groups} groups ready"
    if state.leased:
        return "rollout", f"rollouts: {ready}, {state.leased.total()} leased"
    if state.pending:
        return "rollout", f"a rollout worker with a working engine: {ready}"
    return "prompts", f"prompts: {ready}"

"""The state in a few figures, with what the run is waiting for."""

from msgspec.structs import replace

from rollbook.pipeline import evaluations, rules
from rollbook.pipeline.state import OTHER_REASONS, State
from rollbook.schemas.records import Evaluating, Report, Selection, Stage, Status

_SHOWN_REASONS = 3
_WAITING = "waiting for "


def summarise(state: State, *, live: bool, ending: bool = False) -> Status:
    """`ending` says that the prompts have run out, which only a coordinator knows."""
    ledger = state.ledger
    evaluating, selection = evaluations.progress(state, ending=ending), _selection(state)
    stage, waiting_for = _waiting_for(state, live, evaluating, selection)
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
        reward_errors=ledger.reward_errors,
        selection=selection,
        evaluating=evaluating,
        evaluations=ledger.evaluations,
    )


def with_reports(status: Status, reports: list[Report]) -> Status:
    """A worker that is waiting out a fault, as of a reward service or an engine, names what the run awaits."""
    held = next((report for report in reports if report.error and report.doing.startswith(_WAITING)), None)
    if not held or status.selection.spent or status.stage not in ("rollout", "selection", "evaluation"):
        return replace(status, roles=reports)
    stage: Stage = "evaluation" if status.stage == "evaluation" else "rollout"
    waiting_for = f"{held.doing.removeprefix(_WAITING)}, says {held.role}: {held.error}"
    return replace(status, roles=reports, stage=stage, waiting_for=waiting_for)


def filter_reasons(selection: Selection) -> str:
    """The most common, each with its count."""
    return "; ".join(f"{count}: {reason}" for reason, count in list(selection.reasons.items())[:_SHOWN_REASONS])


def _selection(state: State) -> Selection:
    ledger = state.ledger
    reasons = sorted(ledger.filter_reasons.items(), key=lambda item: (item[0] == OTHER_REASONS, -item[1]))
    short = not state.leased and not state.returned and state.ready.total() < ledger.policy.groups
    return Selection(ledger.filtered, ledger.policy.max_filtered, dict(reasons), rules.over_budget(state) and short)


def _waiting_for(state: State, live: bool, evaluating: list[Evaluating], selection: Selection) -> tuple[Stage, str]:
    ledger, policy = state.ledger, state.ledger.policy
    if policy.steps is not None and state.published_step >= policy.steps and not evaluating:
        return "finished", "nothing: the run is finished"
    if not live:
        return "stopped", f"`rollbook {'train' if policy.trains else 'serve'}`: the run is stopped"
    if state.version is None and (policy.max_staleness is not None or evaluating):
        return "training", "the trainer to publish the first weights"
    if state.version and ledger.step > state.version.step:
        return "training", f"the trainer to finish step {ledger.step}"
    if evaluating:
        return "evaluation", _evaluation_awaited(evaluating[0])
    if rules.batch(state):
        return "training", f"the trainer to take the batch of step {ledger.step + 1}"
    ready = f"{state.ready.total()} of {policy.groups} groups ready" if policy.trains else f"{ledger.accepted} accepted"
    mostly_filtered = selection.filtered >= policy.groups > state.ready.total() and (state.leased or state.pending)
    if selection.spent or mostly_filtered:
        verdict = "groups are being filtered" if state.ready else "every group is filtered"
        count = f"{selection.filtered} of a budget of {selection.budget}" if selection.budget else selection.filtered
        return (
            "selection",
            f"groups that pass the filters: {ready}; {verdict} ({count}): {next(iter(selection.reasons))}",
        )
    if state.leased:
        return "rollout", f"rollouts: {ready}, {state.leased.total()} leased"
    if state.pending:
        return "rollout", f"a rollout worker with a working engine: {ready}"
    return "prompts", f"prompts: {ready}"


def _evaluation_awaited(evaluating: Evaluating) -> str:
    which = f"the evaluation of {evaluating.name} at step {evaluating.step}"
    if evaluating.prompts is None:
        return f"the producer to submit {which}"
    return f"{which}: {evaluating.done} of {evaluating.prompts} prompts done"

"""What the commands print. Text from files, models and errors is shown as text, and never read as markup."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from rollbook.pipeline.status import filter_reasons
from rollbook.schemas.errors import printable
from rollbook.schemas.records import Evaluation, Fate, Status, Version

_LAST_STEPS = 5


def fates_line(submitted: int, fates: Mapping[Fate, int]) -> str:
    return f"{submitted} submitted: " + ", ".join(f"{count} {fate}" for fate, count in fates.items())


def step_line(version: Version, steps: int | None) -> str:
    parts = [f"step {version.step:>{len(str(steps))}}/{steps}"]
    if metrics := version.metrics:
        parts += [
            f"reward {metrics.reward:.3f}",
            f"lag {metrics.lag:.1f}",
            "clip -    " if metrics.clip_fraction is None else f"clip {metrics.clip_fraction:.3f}",
            "mismatch -      " if metrics.mismatch is None else f"mismatch {metrics.mismatch:.1e}",
            f"{metrics.tokens} tokens",
        ]
    parts.append(f"sent {decimal(_sent(version))}")
    if metrics and metrics.skipped:
        parts.append("(skipped: the gradient was not finite)")
    return "  ".join(parts)


def evaluation_line(evaluation: Evaluation) -> str:
    figures = {"reward": evaluation.reward} | {f"pass@{k}": value for k, value in evaluation.pass_at.items()}
    parts = [f"{evaluation.name} at step {evaluation.step}"]
    parts += [f"{name} {'-' if value is None else format(value, '.3f')}" for name, value in figures.items()]
    parts.append(f"{evaluation.prompts} prompts")
    left_out = {"dead prompts": evaluation.dead, "samples with no reward": evaluation.errors}
    if any(left_out.values()):
        parts.append(f"(leaving out {' and '.join(f'{count} {what}' for what, count in left_out.items() if count)})")
    return "  ".join(parts)


def status_text(status: Status) -> str:
    place = "" if status.steps is None else f", at step {status.step} of {status.steps}"
    rows = [
        ("Run", f"{'live' if status.live else 'not running'}{place}"),
        ("Stage", status.stage),
        ("Waiting for", status.waiting_for),
        ("Tasks", fates_line(status.submitted, status.fates)),
    ]
    if status.version:
        rows.append(("Weights", f"version {status.version.id}, hash {status.version.hash}"))
    if status.version and status.version.metrics:
        rows.append(("Last step", step_line(status.version, status.steps)))
    rows += _outcomes(status)
    if lease := status.oldest_lease:
        ages = f"for {lease.seconds:.0f} s; it last got on {lease.idle_seconds:.0f} s ago"
        rows.append(("Oldest lease", f"{lease.task}, on {lease.worker} {ages}"))
    if error := status.last_error:
        when = "" if error.seconds_ago is None else f", {error.seconds_ago:.0f} s ago"
        rows.append(("Last error", f"{error.source}{when}: {error.text}"))
    for report in sorted(status.roles, key=lambda report: report.role):
        doing = f"{report.doing}: {report.error}" if report.error else report.doing
        rows.append((report.role, f"pid {report.pid} on {report.host}, {doing}"))
    return _table(rows)


def summary_text(status: Status, versions: Sequence[Version]) -> str:
    rows = []
    rewards = list({version.step: version.metrics.reward for version in versions if version.metrics}.values())
    if rewards:
        last = rewards[1:][-_LAST_STEPS:] or rewards
        after = f"mean of the last {len(last)} steps" if len(last) > 1 else "last step"
        rows.append(("Reward", f"{rewards[0]:.3f} before (first step), {fmean(last):.3f} after ({after})"))
    rows.append(("Tasks", fates_line(status.submitted, status.fates)))
    rows += _outcomes(status)
    if updates := versions[1:]:
        sent, whole = sum(map(_sent, updates)), sum(version.size for version in updates)
        against = f"against {decimal(whole)} as whole checkpoints ({sent / whole:.2%})"
        rows.append(("Weights", f"{decimal(sent)} sent in {len(updates)} updates, {against}"))
    return _table(rows)


class Progress:
    """A line for each step, evaluation and new error and, on a terminal, a live line of what the run waits for."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, soft_wrap=True)
        self._spinner = Spinner("dots", "starting")
        self.live = Live(self._spinner, console=self._console, transient=True, refresh_per_second=4)
        self.shown = 0  # the newest version that has had its line
        self._evaluations: list[Evaluation] = []  # that have had theirs
        self._errors: dict[str, str] = {}

    def begin(self, status: Status) -> None:
        self.shown = status.version.id if status.version else 0
        self._evaluations = status.evaluations

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text)))

    def update(self, status: Status, versions: Sequence[Version]) -> None:
        lines = [(it.step, step_line(it, status.steps)) for it in versions if it.id > self.shown]
        lines += [
            (it.step, f"evaluation {evaluation_line(it)}") for it in status.evaluations if it not in self._evaluations
        ]
        for _, line in sorted(lines, key=lambda line: line[0]):
            self.note(line)
        self.shown = max([self.shown, *(version.id for version in versions)])
        self._evaluations = status.evaluations
        for report in status.roles:
            if report.error and report.error != self._errors.get(report.role):
                self.note(f"{report.role}: {report.error}")
                self._errors[report.role] = report.error
        self._spinner.text = Text(printable(f"waiting for {status.waiting_for}"))


def _outcomes(status: Status) -> list[tuple[str, str]]:
    rows = [("Evaluation", evaluation_line(it)) for it in sorted(status.evaluations, key=lambda it: it.name)]
    for it in status.evaluating:
        done = "not begun" if it.prompts is None else f"{it.done} of {it.prompts} prompts done"
        rows.append(("Evaluating", f"{it.name} at step {it.step}: {done}"))
    if (selection := status.selection).filtered:
        budget = f", of a budget of {selection.budget}" if selection.budget else ""
        rows.append(
            ("Filtered", f"{selection.filtered} groups for the next batch{budget} ({filter_reasons(selection)})")
        )
    if status.reward_errors:
        rows.append(("No reward", f"{status.reward_errors} samples, whose reward was an error"))
    if status.last_dead and status.fates["dead"]:
        rows.append(("Last dead", f"{status.last_dead.task}: {status.last_dead.reason}"))
    return rows


def _sent(version: Version) -> int:
    stored = version.delta or version.anchor
    return stored.size if stored else 0


def _table(rows: Sequence[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(printable(f"{name:<{width}}  {value}") for name, value in rows)

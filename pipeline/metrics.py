"""A coordinator's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from rollbook.pipeline.committer import Committer
from rollbook.schemas.records import Evaluation, Status

_OF_STEP = ("reward", "lag", "loss", "clip_fraction", "mismatch", "gradient_norm", "tokens", "seconds")
_OF_EVALUATION = ("step", "version", "prompts", "dead", "samples", "errors", "reward")


def of_run(status: Status, committer: Committer) -> Iterator[Metric]:
    version, oldest = status.version, status.oldest_lease
    yield CounterMetricFamily("rollbook_submitted", "Tasks submitted", status.submitted)
    yield CounterMetricFamily("rollbook_accepted", "Groups accepted", status.accepted)
    yield CounterMetricFamily("rollbook_failed", "Tasks that used up their attempts", status.failed)
    yield CounterMetricFamily("rollbook_reward_errors", "Accepted samples that got no reward", status.reward_errors)
    yield GaugeMetricFamily("rollbook_batch_filtered", "Groups filtered for the next batch", status.selection.filtered)
    yield SummaryMetricFamily("rollbook_commit_seconds", "Journal commits", committer.commits, committer.commit_seconds)
    yield GaugeMetricFamily("rollbook_step", "Step of the newest version", status.step)
    yield GaugeMetricFamily("rollbook_version", "Newest version", version.id if version else -1)
    yield GaugeMetricFamily("rollbook_oldest_lease_seconds", "Age of the oldest lease", oldest.seconds if oldest else 0)
    yield _labelled("tasks", "Tasks by fate", "fate", dict(status.fates.items()))
    yield _labelled("waiting", "1 for the stage that the run is waiting for", "stage", {status.stage: 1})
    yield _labelled("role_failing", "1 if it reports an error", "role", {r.role: bool(r.error) for r in status.roles})
    served = {
        report.role: -1 if report.version is None else report.version for report in status.roles if report.address
    }
    yield _labelled("engine_version", "Version in service, or -1", "engine", dict(served.items()))
    if version and version.metrics:
        values = {name: value for name in _OF_STEP if (value := getattr(version.metrics, name)) is not None}
        yield _labelled("last_step", "Metrics of the newest step", "metric", values)
    if status.evaluations:
        yield _of_evaluations(status.evaluations)


def _of_evaluations(evaluations: list[Evaluation]) -> Metric:
    family = GaugeMetricFamily("rollbook_evaluation", "Figures of a set's newest evaluation", labels=["set", "metric"])
    for name, newest in {evaluation.name: evaluation for evaluation in evaluations}.items():
        values = {metric: getattr(newest, metric) for metric in _OF_EVALUATION}
        for metric, value in (values | {f"pass@{k}": value for k, value in newest.pass_at.items()}).items():
            if value is not None:
                family.add_metric([name, metric], value)
    return family


def _labelled(name: str, help: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"rollbook_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family

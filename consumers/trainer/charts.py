"""Metrics and evaluations, sent to TensorBoard or Weights & Biases. A failure there never stops training."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import msgspec

from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.errors import describe
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Evaluation, Version

_Sink = Callable[[int, dict[str, float]], None]
logger = logging.getLogger(__name__)


class Charts:
    def __init__(self, sinks: list[_Sink], *, evaluated: bool) -> None:
        self._sinks = sinks
        self.wants_evaluations = evaluated and bool(sinks)
        self._sent: set[tuple[str, int]] = set()

    def add_version(self, version: Version) -> None:
        if version.metrics:
            values = msgspec.structs.asdict(version.metrics)
            self._send("train", version.step, values | {"delta_bytes": version.delta.size if version.delta else None})

    def add_evaluations(self, evaluations: Iterable[Evaluation]) -> None:
        """Those that were given before are passed over."""
        for it in evaluations:
            if (it.name, it.step) not in self._sent:
                self._sent.add((it.name, it.step))
                passes = {f"pass@{k}": value for k, value in it.pass_at.items()}
                values = {"reward": it.reward, **passes, "dead": it.dead, "errors": it.errors}
                self._send(f"evaluation/{it.name}", it.step, values)

    def _send(self, section: str, step: int, values: Mapping[str, float | None]) -> None:
        for sink in self._sinks:
            with _excused():
                sink(step, {f"{section}/{name}": float(it) for name, it in values.items() if it is not None})


@contextmanager
def charts(folder: RunFolder, manifest: Manifest) -> Iterator[Charts]:
    config = manifest.config.charts
    sinks: list[_Sink] = []
    with ExitStack() as stack:
        for wanted, service in ((config.tensorboard, _tensorboard), (config.wandb, _wandb)):
            if wanted:
                with _excused():
                    sinks.append(stack.enter_context(service(wanted, folder, manifest)))
        yield Charts(sinks, evaluated=bool(manifest.config.evaluation.sets))


@contextmanager
def _tensorboard(path: str, folder: RunFolder, manifest: Manifest) -> Iterator[_Sink]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(f"{path}/{folder.name}") as writer:
        yield send


@contextmanager
def _wandb(project: str, folder: RunFolder, manifest: Manifest) -> Iterator[_Sink]:
    """A restarted trainer goes on with the same W&B run. Only the config and the metrics are sent."""
    import wandb

    entity, _, project = project.rpartition("/")
    settings = wandb.Settings(console="off", silent=True, disable_git=True, save_code=False, x_disable_meta=True)
    folder.logs.mkdir(parents=True, exist_ok=True)
    with wandb.init(
        entity or None,
        project,
        dir=folder.logs,
        id=manifest.id,
        name=folder.name,
        resume="allow",
        config=manifest.config.flat(),
        allow_val_change=True,
        settings=settings,
    ) as run:
        run.define_metric("*", step_metric="step")  # its own count cannot go back to a step for its evaluation
        yield lambda step, values: run.log({"step": step, **values})


@contextmanager
def _excused() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each service's library fails in its own ways
        logger.warning("metrics could not be charted: %s", describe(error))

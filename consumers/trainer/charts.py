"""Each step's metrics, sent to TensorBoard or Weights & Biases. A failure there never stops training."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.errors import describe
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Version

_Sink = Callable[[int, dict[str, float]], None]
logger = logging.getLogger(__name__)


@contextmanager
def charts(folder: RunFolder, manifest: Manifest) -> Iterator[Callable[[Version], None]]:
    config = manifest.config.charts
    sinks: list[_Sink] = []

    def chart(version: Version) -> None:
        if version.metrics:
            values = msgspec.structs.asdict(version.metrics)
            values["delta_bytes"] = version.delta.size if version.delta else None
            for sink in sinks:
                with _excused():
                    sink(version.step, {key: float(value) for key, value in values.items() if value is not None})

    with ExitStack() as stack:
        for wanted, service in ((config.tensorboard, _tensorboard), (config.wandb, _wandb)):
            if wanted:
                with _excused():
                    sinks.append(stack.enter_context(service(wanted, folder, manifest)))
        yield chart


@contextmanager
def _tensorboard(path: str, folder: RunFolder, manifest: Manifest) -> Iterator[_Sink]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(f"train/{name}", value, step)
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
        yield lambda step, values: run.log({f"train/{name}": it for name, it in values.items()}, step, commit=True)


@contextmanager
def _excused() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each service's library fails in its own ways
        logger.warning("metrics could not be charted: %s", describe(error))

"""Each rank's training loop. After a restart it retrains the recorded batches that its checkpoint has not seen."""

import logging
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from rollbook.consumers.models import loading, source
from rollbook.consumers.trainer.learner import Learner
from rollbook.consumers.trainer.link import Link
from rollbook.consumers.trainer.ranks import Ranks
from rollbook.infra.store import Store
from rollbook.pipeline import checkpoints
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.weights import chain
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Cursor, Metrics

_MAX_SKIPS_IN_A_ROW = 3
logger = logging.getLogger(__name__)


def train(
    link: Link,
    folder: RunFolder,
    manifest: Manifest,
    device: torch.device,
    say: Callable[[str], None] = lambda doing: None,
    stopped: Callable[[], bool] = lambda: False,
) -> None:
    config, origin = manifest.config.train, manifest.origin
    say("loading the model")
    if link.flush() is None:
        link.publish(
            {} if link.ranks.rank else loading.read_source(source.find(manifest), manifest.config.weights.dtype), 0
        )
    published = newest.step if (newest := link.flush()) else 0
    learner = Learner(folder.model, chain.read_first(folder.store), manifest.config, device, link.ranks)
    torch.manual_seed(manifest.config.seed)
    saved = cursor = restore(learner, folder.store, link.ranks)
    fork_point = published if origin and (origin.kind, origin.step) == ("fork", published) else None
    skips = 0

    def publish(metrics: Metrics | None = None) -> None:
        tensors, dtypes = learner.weights()
        link.publish(tensors, cursor.count, dtype=dtypes, metrics=metrics)

    def checkpoint() -> Cursor:
        say(f"saving the checkpoint of step {cursor.count}")
        link.flush()  # so that no checkpoint is ahead of the newest version
        save(learner, folder.store, link.ranks, cursor, config.keep_checkpoints)
        return cursor

    if cursor.count > published:
        publish()
    elif cursor.count == fork_point:
        learner.align(link.published())
    say(f"waiting for the batch of step {cursor.count + 1}")
    idle_since = time.monotonic()
    for step in link.batches(cursor, stopped):
        waited = time.monotonic() - idle_since
        say(f"{'retraining' if step.number <= published else 'training'} step {step.number}")
        learner.configure(manifest.config_at(step.number))
        metrics, cursor = replace(learner.step(step.groups, step.number), waited_seconds=waited), step.cursor
        if link.ranks.rank == 0:
            logger.info("step %d: %s", step.number, metrics)
        skips = skips + 1 if metrics.skipped else 0
        if skips == _MAX_SKIPS_IN_A_ROW:
            raise InputError(f"the gradient was NaN or infinite in {skips} steps in a row, up to step {step.number}")
        if step.number == fork_point:
            learner.align(link.published())
        elif step.number >= published:
            publish(metrics)
        if step.number % config.checkpoint_every == 0 or step.number == fork_point:
            saved = checkpoint()
        say(f"waiting for the batch of step {step.number + 1}")
        idle_since = time.monotonic()
    if saved != cursor:
        checkpoint()
    say("finishing")
    link.chart_last_evaluations(stopped)


def save(learner: Learner, store: Store, ranks: Ranks, cursor: Cursor, keep: int) -> None:
    shard = checkpoints.write_shard(store, learner.state(), cursor.count) if ranks.rank else ""
    shards = ranks.gather(shard)[1:]
    if ranks.rank == 0:
        checkpoints.write(store, learner.state(), cursor, keep, shards)


def restore(learner: Learner, store: Store, ranks: Ranks) -> Cursor:
    """The first rank picks the checkpoint, so that all go on from the same step."""
    found = None if ranks.rank else checkpoints.newest(store, learner.wanted_rows)
    cursor = ranks.share(found[1] if found else Cursor(), Cursor)
    if cursor.count:
        learner.restore((found or checkpoints.read(store, cursor.count, learner.wanted_rows))[0])
    return cursor

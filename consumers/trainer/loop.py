"""The training loop. After a restart it retrains the recorded batches that its checkpoint has not seen."""

import logging
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from rollbook.consumers.models import loading, source
from rollbook.consumers.trainer.learner import Learner
from rollbook.consumers.trainer.link import Link
from rollbook.pipeline import checkpoints
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.weights import chain
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Cursor, Metrics

_MAX_SKIPS_IN_A_ROW = 3
logger = logging.getLogger(__name__)


def train(
    link: Link, folder: RunFolder, manifest: Manifest, say: Callable[[str], None], stopped: Callable[[], bool]
) -> None:
    config = manifest.config.train
    say("loading the model")
    learner, cursor = _restore(link, folder, manifest)
    published = newest.step if (newest := link.flush()) else 0
    saved, skips = cursor, 0
    origin = manifest.origin
    fork_point = published if origin and (origin.kind, origin.step) == ("fork", published) else None

    def publish(metrics: Metrics | None = None) -> None:
        tensors, dtypes = learner.weights()
        link.publish(tensors, cursor.count, dtype=dtypes, metrics=metrics)

    def save() -> Cursor:
        say(f"saving the checkpoint of step {cursor.count}")
        link.flush()  # so that no checkpoint is ahead of the newest version
        checkpoints.write(folder.store, learner.state(), cursor, config.keep_checkpoints)
        return cursor

    if cursor.count > published:
        publish()
    elif cursor.count == fork_point:
        learner.align(link.published())
    say(f"waiting for the batch of step {cursor.count + 1}")
    idle_since = time.monotonic()
    for step in link.batches(cursor, stopped):
        say(f"{'retraining' if step.number <= published else 'training'} step {step.number}")
        waited, settings = time.monotonic() - idle_since, manifest.config_at(step.number)
        learner.configure(settings.train, settings.rollout.temperature)
        metrics, cursor = replace(learner.step(step.groups, step.number), waited_seconds=waited), step.cursor
        logger.info("step %d: %s", step.number, metrics)
        skips = skips + 1 if metrics.skipped else 0
        if skips == _MAX_SKIPS_IN_A_ROW:
            raise InputError(f"the gradient was NaN or infinite in {skips} steps in a row, up to step {step.number}")
        if step.number == fork_point:
            learner.align(link.published())
        elif step.number >= published:
            publish(metrics)
        if step.number % config.checkpoint_every == 0 or step.number == fork_point:
            saved = save()
        say(f"waiting for the batch of step {step.number + 1}")
        idle_since = time.monotonic()
    if saved != cursor:
        save()


def _restore(link: Link, folder: RunFolder, manifest: Manifest) -> tuple[Learner, Cursor]:
    config = manifest.config
    device = loading.claim_device(config.train.device, config.train.threads, shared=config.train.max_staleness > 0)
    if link.flush() is None:
        link.publish(loading.read_source(source.find(manifest), config.weights.dtype), 0)
        link.flush()
    learner = Learner(folder.model, chain.read_first(folder.store), config.train, config.rollout.temperature, device)
    torch.manual_seed(config.seed)
    state, cursor = checkpoints.newest(folder.store) or (None, Cursor())
    if state:
        learner.restore(state)
    if manifest.origin and cursor.count <= manifest.origin.step:
        cursor = Cursor(cursor.count)  # its position may be in a parent's journal
    return learner, cursor

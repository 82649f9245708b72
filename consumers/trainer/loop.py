"""The training loop. After a restart it retrains the recorded batches that its checkpoint has not seen."""

import logging
from collections.abc import Callable

import torch

from rollbook.consumers.models import loading, source
from rollbook.consumers.trainer.learner import Learner
from rollbook.consumers.trainer.link import Link
from rollbook.pipeline import checkpoints
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.weights import chain
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Cursor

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

    def save() -> Cursor:
        say(f"saving the checkpoint of step {cursor.count}")
        link.flush()  # so that no checkpoint is ahead of the newest version
        checkpoints.write(folder.store, learner.state(), cursor, config.keep_checkpoints)
        return cursor

    say(f"waiting for the batch of step {cursor.count + 1}")
    for step in link.batches(cursor, stopped):
        say(f"{'retraining' if step.number <= published else 'training'} step {step.number}")
        metrics, cursor = learner.step(step.groups, step.number), step.cursor
        logger.info("step %d: %s", step.number, metrics)
        skips = skips + 1 if metrics.skipped else 0
        if skips == _MAX_SKIPS_IN_A_ROW:
            raise InputError(f"the gradient was NaN or infinite in {skips} steps in a row, up to step {step.number}")
        if step.number >= published:
            tensors, dtypes = learner.weights()
            link.publish(tensors, step.number, dtype=dtypes, metrics=metrics)
        if step.number % config.checkpoint_every == 0:
            saved = save()
        say(f"waiting for the batch of step {step.number + 1}")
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
    return learner, cursor

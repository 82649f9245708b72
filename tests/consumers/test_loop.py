"""The loop in this process, on runs whose groups are ready."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from rollbook.consumers.trainer import loop
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.hashing import digest
from rollbook.schemas.manifest import Origin, Stage
from rollbook.schemas.records import Cursor, Position
from tests.support.training import stocked_run


def train(run, origin=None, **changes):
    manifest = run.folder.manifest()
    config = replace(manifest.config, train=replace(manifest.config.train, **changes))
    run.folder.write_manifest(manifest := replace(manifest, config=config, origin=origin))
    with run.trainer() as link:
        loop.train(link, run.folder, manifest, torch.device("cpu"))
    return [(version.step, version.hash) for version in run.published()]


@pytest.fixture
def run(tiny_model, tmp_path):
    return stocked_run(tmp_path / "run", tiny_model, 3, checkpoint_every=1, keep_checkpoints=9)


def test_inherited_steps_are_retrained_under_their_own_settings(run):
    before, stage = train(run, steps=2), Stage(2, run.config, None)
    state, _ = checkpoints.read(run.folder.store, 2)
    first, _ = checkpoints.read(run.folder.store, 1)
    shutil.rmtree(run.folder.path / "checkpoints")
    checkpoints.write(run.folder.store, first, Cursor(1, Position(10**6, 7, 7)), 9)  # as in a parent's journal
    after = train(run, Origin("fork", "", 2, 0, [stage]), steps=3, learning_rate=0.0, loss="gspo")
    assert digest(checkpoints.read(run.folder.store, 2)[0]) == digest(state)
    assert after == [*before, (3, before[-1][1])]
    assert all(version.metrics.waited_seconds > 0 for version in run.published()[1:])


def test_a_fork_goes_on_from_the_published_weights_even_if_retraining_misses_them(run):
    before = train(run, steps=2)
    shutil.rmtree(run.folder.path / "checkpoints")
    astray = replace(run.config, train=replace(run.config.train, learning_rate=5e-3))
    after = train(run, Origin("fork", "", 2, 0, [Stage(2, astray, None)]), steps=3, learning_rate=0.0)
    assert after == [*before, (3, before[-1][1])]


def test_a_checkpoint_that_is_ahead_of_the_newest_version_is_published(run, tiny_model, tmp_path):
    expected = train(run, steps=2)
    other = stocked_run(tmp_path / "other", tiny_model, 3)
    with other.trainer() as link:
        list(link.batches())
    other.folder.store.adopt(run.folder.store, checkpoints.name_of(2))
    assert train(other, Origin("replay", "", 3, 0, []))[:2] == [expected[0], expected[2]]

import numpy as np
import pytest

from rollbook.infra.store import names
from rollbook.pipeline.state import State
from rollbook.pipeline.weights import chain
from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.events import Published


def weights_at(step, changes=20):
    rng = np.random.default_rng(0)
    values = rng.integers(0x3C00, 0x3E00, 20_000, np.uint16)
    for _ in range(step):
        values[rng.integers(0, len(values), changes)] += rng.integers(1, 1 + changes, changes, np.uint16)
    return {"w": Tensor("BF16", values.shape, values.view(np.uint8))}


class Chain:
    """A writer, and the versions that the queue would offer."""

    def __init__(self, store, changes=20, **config):
        self.store, self.changes, self.config, self.state = store, changes, WeightsConfig(**config), State()
        self.restart()

    @property
    def versions(self):
        return self.state.ledger.versions

    def restart(self):
        self.writer = chain.Writer(self.store, self.config, self.versions)

    def grow(self, last):
        for step in range(self.versions[-1].step + 1 if self.versions else 0, last + 1):
            self.state.apply(Published(self.writer.write(weights_at(step, self.changes), step)))
            self.writer.retire()
        return self.versions

    def fetched_by(self, follower):
        """Advance it, and return which files it read."""
        names, get = [], self.store.get
        self.store.get = lambda name: names.append(name) or get(name)
        follower.advance(self.versions)
        del self.store.get
        assert digest(follower.weights) == digest(weights_at(self.versions[-1].step, self.changes))
        return [f"{name.split('.')[1]} {int(name[9:15])}" for name in names]


def test_an_engine_takes_the_cheapest_route(store):
    line, behind = Chain(store, anchor_every=4), chain.Follower(store)
    behind.advance(line.grow(2))
    line.grow(5)
    assert line.fetched_by(behind) == ["delta 3", "delta 4", "delta 5"]
    assert line.fetched_by(behind) == []
    assert line.fetched_by(chain.Follower(store)) == ["anchor 4", "delta 5"]


def test_an_anchor_is_taken_when_the_deltas_are_larger(store):
    line, behind = Chain(store, changes=30_000, anchor_every=4), chain.Follower(store)
    behind.advance(line.grow(0))
    line.grow(4)
    assert line.fetched_by(behind) == ["anchor 4"]


@pytest.mark.parametrize("anchor_every", [1, 3, 50])
def test_with_two_versions_kept_a_lagging_and_a_new_engine_reach_the_newest(store, anchor_every):
    line, behind = Chain(store, anchor_every=anchor_every, keep=2), chain.Follower(store)
    behind.advance(line.grow(4))
    line.restart()
    line.grow(9)
    for follower in (behind, chain.Follower(store)):
        line.fetched_by(follower)
        assert np.array_equal(follower.weights["w"].data, weights_at(9)["w"].data)
    first = {1: 8, 3: 6, 50: 1}[anchor_every]
    assert {int(name[9:15]) for name in names(store, "versions")} == {0, *range(first, 10)}
    assert digest(chain.read_first(store)) == digest(weights_at(0))


def test_the_queue_remembers_only_the_last_two_anchors_versions(store):
    assert [version.id for version in Chain(store, anchor_every=3).grow(10)] == [6, 7, 8, 9, 10]


def test_a_damaged_delta_is_gone_round_by_a_later_anchor(store):
    line, behind = Chain(store, anchor_every=3), chain.Follower(store)
    behind.advance(line.grow(0))
    store.put(line.grow(2)[2].delta.name, [b"rubbish"])
    with pytest.raises(DamagedError, match="version 2 cannot be rebuilt"):
        behind.advance(line.versions)
    assert digest(behind.weights) == behind.version.hash
    line.grow(4)
    assert line.fetched_by(behind)[-2:] == ["anchor 3", "delta 4"]


def test_a_sound_file_of_other_weights_is_refused(store):
    line = Chain(store, anchor_every=2)
    versions = line.grow(2)
    store.put(versions[2].anchor.name, [store.get(versions[0].anchor.name)])
    store.put(versions[2].delta.name, [store.get(versions[1].delta.name)])
    with pytest.raises(DamagedError, match="does not match its hash"):
        chain.Follower(store).advance(versions)


def test_a_new_writer_mends_a_broken_chain_with_an_anchor(store):
    line = Chain(store)
    store.delete(line.grow(2)[1].delta.name)
    line.restart()
    line.grow(4)
    assert line.fetched_by(chain.Follower(store)) == ["anchor 3", "delta 4"]


def test_a_retrained_step_is_a_new_version_only_if_its_bytes_differ(store):
    line = Chain(store)
    line.grow(2)
    line.writer.write(weights_at(3), 3)
    line.restart()
    assert line.writer.write(weights_at(2), 2) is None
    other = line.writer.write(weights_at(7), 2)
    assert (other.id, other.step) == (3, 2)
    assert len(names(store, "versions")) == 5  # until its id is taken, the unpublished file may be a live trainer's
    line.writer.retire()
    assert names(store, "versions")[3:] == other.files()

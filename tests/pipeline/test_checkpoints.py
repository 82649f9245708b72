import numpy as np
import pytest

from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.records import Cursor, Position


def save(store, step):
    state = {"w": Tensor("U8", (100,), np.full(100, step, np.uint8))}
    checkpoints.write(store, state, Cursor(step, Position(step, 1, 2)), keep=2)


def test_the_newest_are_kept_with_their_cursors(store):
    for step in (1, 2, 10):
        save(store, step)
    state, cursor = checkpoints.newest(store)
    assert (checkpoints.steps(store), list(state), cursor) == ([2, 10], ["w"], Cursor(10, Position(10, 1, 2)))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b'"count":2', b'"count":3')])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(store, damage):
    save(store, 1)
    save(store, 2)
    store.put(checkpoints.name_of(2), [damage(bytes(store.get(checkpoints.name_of(2))))])
    assert checkpoints.newest(store)[1].count == 1

import numpy as np
import pytest

from rollbook.infra.store import names
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.errors import DamagedError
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


def save_sharded(store, step, matrix, cuts, *, finish=True):
    parts = [{"w": Tensor("U8", part.shape, part.reshape(-1))} for part in np.split(matrix, cuts)]
    shards = [checkpoints.write_shard(store, part, step) for part in parts[1:]]
    if finish:
        checkpoints.write(store, parts[0], Cursor(step), 2, shards)


MATRIX = np.arange(15, dtype=np.uint8).reshape(5, 3)


@pytest.mark.parametrize("cuts", [[], [3], [2, 4, 5]])
def test_any_rows_can_be_read_whoever_saved_them(store, cuts):
    save_sharded(store, 1, MATRIX, cuts)
    for start in range(6):
        for stop in range(start, 6):
            found = checkpoints.read(store, 1, lambda name, count, rows=slice(start, stop): rows)[0]["w"]
            assert found.data.reshape(found.shape).tolist() == MATRIX[start:stop].tolist()
    assert checkpoints.read(store, 1)[0]["w"].data.tolist() == list(range(15))


def test_shards_count_only_with_their_head_and_go_with_it(store):
    save_sharded(store, 1, MATRIX, [3])
    save_sharded(store, 1, MATRIX + 1, [3], finish=False)
    save_sharded(store, 2, MATRIX + 2, [1, 2], finish=False)
    assert checkpoints.newest(store)[0]["w"].data.tolist() == list(range(15))
    assert (checkpoints.steps(store), checkpoints.surplus(store, 1)) == ([1], [])
    save_sharded(store, 2, MATRIX, [3])
    assert [checkpoints.files(store, 2).index(checkpoints.name_of(2)), len(checkpoints.files(store, 2))] == [1, 2]
    surplus = checkpoints.surplus(store, 1)
    assert (surplus[0], set(surplus)) == (checkpoints.name_of(1), set(checkpoints.files(store, 1)))
    save_sharded(store, 3, MATRIX, [])
    assert names(store, "checkpoints") == [*checkpoints.files(store, 2), checkpoints.name_of(3)]


@pytest.mark.parametrize("swap", [True, False])
def test_a_missing_or_foreign_shard_is_damage(store, swap):
    save_sharded(store, 1, MATRIX, [3])
    save_sharded(store, 2, MATRIX + 1, [3])
    old, new = (checkpoints.files(store, step)[0] for step in (1, 2))
    store.put(new, [store.get(old)]) if swap else store.delete(new)
    with pytest.raises(DamagedError, match=new):
        checkpoints.verify(store, 2)
    assert checkpoints.newest(store)[1].count == 1

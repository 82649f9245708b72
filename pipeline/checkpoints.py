"""A trainer's checkpoints. One counts once its head is stored: the file with its cursor and the names of its shards.

A trainer on one rank writes the head alone. Each further rank adds a shard, with the next rows of the tensors that
are split. A reader may take any rows, so it can be one of any number of ranks.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from rollbook.infra.store import Store, names
from rollbook.pipeline.weights import hashing, tensors
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.errors import DamagedError, check_format
from rollbook.schemas.records import Cursor

FORMAT = "1"
_FORMAT_KEY = "rollbook.checkpoint"
FOLDER = "checkpoints"
_CURSOR, _SHARDS = "cursor", "shards"  # tensors and not metadata, so that the hash covers them
Rows = Callable[[str, int], slice]  # given a tensor's name and how many rows it has
logger = logging.getLogger(__name__)


def name_of(step: int, shard: str | None = None) -> str:
    return f"{FOLDER}/{step:06d}{f'-{shard}' if shard else ''}.safetensors"


def steps(store: Store) -> list[int]:
    return sorted(step for name, step in _listing(store).items() if name == name_of(step))


def files(store: Store, step: int) -> list[str]:
    """All of a step's files. The one that makes the checkpoint count comes last."""
    return sorted((name for name, own in _listing(store).items() if own == step), key=name_of(step).__eq__)


def surplus(store: Store, keep: int) -> list[str]:
    """The files of steps before the newest `keep` complete checkpoints, in an order that is safe to delete in."""
    return _before(store, steps(store)[-keep:])


def write_shard(store: Store, state: Weights, step: int) -> str:
    """Returns its hash. That is also its name, so saving a step again never breaks the checkpoint that it has."""
    hash = hashing.digest(state)
    _put(store, name_of(step, hash), state, hash)
    return hash


def write(store: Store, state: Weights, cursor: Cursor, keep: int, shards: Sequence[str] = ()) -> None:
    """Complete a checkpoint whose shards are all stored, and only then delete those beyond the newest `keep`."""
    step, state = cursor.count, {**state, _CURSOR: _json(cursor)} | ({_SHARDS: _json(shards)} if shards else {})
    store.sweep(FOLDER)
    _put(store, name_of(step), state, hashing.digest(state))
    own = {name_of(step, shard) for shard in (None, *shards)}
    kept = [other for other in steps(store) if other <= step][-keep:]
    for name in [*_before(store, kept), *(name for name in files(store, step) if name not in own)]:
        store.delete(name)


def verify(store: Store, step: int) -> None:
    for _ in _parts(store, step):
        pass


def read(store: Store, step: int, rows: Rows | None = None) -> tuple[dict[str, Tensor], Cursor]:
    """The tensors, whole or only their `rows`, however many ranks saved them."""
    parts = list(_parts(store, step))
    cursor = msgspec.json.decode(parts[0].pop(_CURSOR).data.data, type=Cursor)
    return {name: _joined(name, [part[name] for part in parts if name in part], rows) for name in parts[0]}, cursor


def newest(store: Store, rows: Rows | None = None) -> tuple[dict[str, Tensor], Cursor] | None:
    """The last sound checkpoint. Passing over a damaged one loses only time, since every batch is recorded."""
    for step in reversed(steps(store)):
        try:
            return read(store, step, rows)
        except DamagedError as error:
            logger.warning("%s, so training goes on from an earlier step", error)
    return None


def _parts(store: Store, step: int) -> Iterator[dict[str, Tensor]]:
    head = _get(store, name_of(step))
    shards = msgspec.json.decode(head.pop(_SHARDS, _json([])).data.data, type=list[str])
    yield head
    for shard in shards:
        yield _get(store, name_of(step, shard), shard)


def _joined(name: str, pieces: Sequence[Tensor], rows: Rows | None) -> Tensor:
    first = pieces[0]
    if not first.shape:
        return first
    count = sum(piece.shape[0] for piece in pieces)
    wanted = range(count)[rows(name, count) if rows else slice(None)]
    width = sum(len(piece.data) for piece in pieces) // max(count, 1)
    start, stop, taken = wanted.start * width, wanted.stop * width, []
    for piece in pieces:
        if len(data := piece.data[max(start, 0) : max(stop, 0)]):
            taken.append(data)
        start, stop = start - len(piece.data), stop - len(piece.data)
    data = taken[0] if len(taken) == 1 else np.concatenate([first.data[:0], *taken])
    return Tensor(first.dtype, (len(wanted), *first.shape[1:]), data)


def _put(store: Store, name: str, state: Weights, hash: str) -> None:
    store.put(name, tensors.serialise(state, {_FORMAT_KEY: FORMAT, "hash": hash}))


def _get(store: Store, name: str, hash: str | None = None) -> dict[str, Tensor]:
    state, metadata = tensors.parse(store.get(name), name)
    check_format(name, metadata.get(_FORMAT_KEY, FORMAT), FORMAT, "checkpoint format")
    if hashing.digest(state) != (hash or metadata.get("hash")):
        raise DamagedError(f"{name} does not match its hash")
    return state


def _json(value: object) -> Tensor:
    data = np.frombuffer(msgspec.json.encode(value), np.uint8)
    return Tensor("U8", data.shape, data)


def _listing(store: Store) -> dict[str, int]:
    """Each file, with its step."""
    matches = (re.fullmatch(rf"{FOLDER}/(\d+)(-\w+)?\.safetensors", name) for name in names(store, FOLDER))
    return {match[0]: int(match[1]) for match in matches if match}


def _before(store: Store, kept: list[int]) -> list[str]:
    """Heads come first, so that no checkpoint counts while its shards go."""
    old = {name: step for name, step in _listing(store).items() if step < min(kept, default=0)}
    return sorted(old, key=lambda name: name != name_of(old[name]))

"""A trainer's checkpoints. Each is one file, so its tensors and its cursor are saved together or not at all."""

import logging
import re

import msgspec
import numpy as np

from rollbook.infra.store import Store, names
from rollbook.pipeline.weights import hashing, tensors
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.records import Cursor

FORMAT = "1"
_FORMAT_KEY = "rollbook.checkpoint"
_FOLDER = "checkpoints"
_CURSOR = "cursor"  # a tensor and not metadata, so that the hash covers it
logger = logging.getLogger(__name__)


def name_of(step: int) -> str:
    return f"{_FOLDER}/{step:06d}.safetensors"


def steps(store: Store) -> list[int]:
    stems = (name.removeprefix(f"{_FOLDER}/").removesuffix(".safetensors") for name in names(store, _FOLDER))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def files(store: Store, step: int) -> list[str]:
    """All of a step's files. The one that makes the checkpoint count comes last."""
    return sorted((name for name in names(store, _FOLDER) if _step_of(name) == step), key=name_of(step).__eq__)


def surplus(store: Store, keep: int) -> list[str]:
    """The files of steps before the newest `keep` complete checkpoints, in an order that is safe to delete in."""
    return _before(store, steps(store)[-keep:])


def verify(store: Store, step: int) -> None:
    read(store, step)


def write(store: Store, state: Weights, cursor: Cursor, keep: int) -> None:
    """Save a checkpoint, and only then delete those beyond the newest `keep`."""
    place = np.frombuffer(msgspec.json.encode(cursor), np.uint8)
    state = {**state, _CURSOR: Tensor("U8", place.shape, place)}
    store.sweep(_FOLDER)
    store.put(name_of(cursor.count), tensors.serialise(state, {_FORMAT_KEY: FORMAT, "hash": hashing.digest(state)}))
    for name in _before(store, [step for step in steps(store) if step <= cursor.count][-keep:]):
        store.delete(name)


def read(store: Store, step: int) -> tuple[dict[str, Tensor], Cursor]:
    name = name_of(step)
    state, metadata = tensors.parse(store.get(name), name)
    if metadata.get(_FORMAT_KEY, FORMAT) != FORMAT:
        raise InputError(f"{name} has checkpoint format {metadata[_FORMAT_KEY]}; upgrade Rollbook to read it")
    if hashing.digest(state) != metadata.get("hash"):
        raise DamagedError(f"{name} does not match its hash")
    return state, msgspec.json.decode(state.pop(_CURSOR).data.data, type=Cursor)


def newest(store: Store) -> tuple[dict[str, Tensor], Cursor] | None:
    """The last sound checkpoint. Passing over a damaged one loses only time, since every batch is recorded."""
    for step in reversed(steps(store)):
        try:
            return read(store, step)
        except DamagedError as error:
            logger.warning("%s, so training goes on from an earlier step", error)
    return None


def _step_of(name: str) -> int | None:
    match = re.fullmatch(rf"{_FOLDER}/(\d+)(-\w+)?\.safetensors", name)
    return int(match[1]) if match else None


def _before(store: Store, kept: list[int]) -> list[str]:
    old = [name for name in names(store, _FOLDER) if (step := _step_of(name)) and step < min(kept, default=0)]
    return sorted(old, key=lambda name: "-" in name)

"""The change from one set of weights to the next, naming both by hash."""

import numpy as np
import xxhash
import zstandard
from msgspec import Struct

from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.tensors import Tensor, Weights, parse, serialise
from rollbook.schemas.errors import DamagedError, InputError


class Delta(Struct):
    parts: list[bytes | memoryview]
    base: str
    result: str
    changed: int


def encode(old: Weights, new: Weights, *, base: str | None = None, threads: int | None = None) -> Delta:
    base, result = base or digest(old), digest(new)
    masks = {name: Tensor(t.dtype, t.shape, _xor(old, name, t)) for name, t in new.items()}
    changed = sum(int(np.count_nonzero(mask.data)) for mask in masks.values())
    body = zstandard.compress(b"".join(serialise(masks, {})), 1)
    metadata = {"version": "0", "base": base, "result": result, "checksum": _checksum(base, result, body)}
    parts = serialise({"body": Tensor("U8", (len(body),), np.frombuffer(body, np.uint8))}, metadata)
    return Delta(list(parts), base, result, changed)


def apply(
    weights: dict[str, Tensor], data: memoryview, name: str, *, base: str | None = None, threads: int | None = None
) -> str:
    expected, result = ends(data, name)
    if expected != (base or digest(weights)):
        raise InputError(f"{name} was made from other weights")
    masks, _ = parse(memoryview(zstandard.decompress(parse(data, name)[0]["body"].data.data)), name)
    new = {key: Tensor(t.dtype, t.shape, _xor(weights, key, t)) for key, t in masks.items()}
    if digest(new) != result:
        raise DamagedError(f"{name} does not give the weights that it names")
    for key in weights.keys() - new.keys():
        del weights[key]
    for key, tensor in new.items():
        if key in weights and (weights[key].dtype, weights[key].shape) == (tensor.dtype, tensor.shape):
            weights[key].data[:] = tensor.data
        else:
            weights[key] = tensor
    return result


def ends(data: memoryview, name: str) -> tuple[str, str]:
    tensors, metadata = parse(data, name)
    base, result = metadata.get("base", ""), metadata.get("result", "")
    if "body" not in tensors or metadata.get("checksum") != _checksum(base, result, tensors["body"].data.tobytes()):
        raise DamagedError(f"{name} does not match its checksum")
    return base, result


def _xor(old: Weights, name: str, tensor: Tensor) -> np.ndarray:
    comparable = name in old and len(old[name].data) == len(tensor.data)
    return tensor.data ^ old[name].data if comparable else tensor.data.copy()


def _checksum(base: str, result: str, body: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(f"{base} {result}".encode() + body)

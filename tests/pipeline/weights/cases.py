"""Weights to make deltas between, and ways to forge a delta that passes its checksum."""

import json

import numpy as np
from msgspec import structs

from rollbook.pipeline.weights import container, delta, tensors
from rollbook.pipeline.weights.tensors import BITS, Tensor


def tensor(dtype, array, shape=None):
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy()
    return Tensor(dtype, (8 * len(data) // BITS[dtype],) if shape is None else shape, data)


def rounded(masters, dtype):
    if dtype == "BF16":
        return tensor(dtype, ((masters.view(np.uint32) + 0x8000) >> 16).astype(np.uint16))
    return tensor(dtype, masters.astype({"F16": np.float16, "F32": np.float32}[dtype]))


def versions(sizes, count=2, *, rate=1e-5, dtype="BF16", seed=0):
    """What an optimiser publishes: steps of one scale on fp32 masters, rounded."""
    random = np.random.default_rng(seed)
    masters = {name: 0.05 * random.standard_normal(size, np.float32) for name, size in sizes.items()}
    published = []
    for _ in range(count):
        published.append({name: rounded(master, dtype) for name, master in masters.items()})
        for master in masters.values():
            master += rate * (random.random(len(master), np.float32) - 0.5)
    return published


def bits(weights):
    return {name: (t.dtype, t.shape, t.data.tobytes()) for name, t in weights.items()}


def file(old, new, **options):
    return memoryview(b"".join(delta.encode(old, new, **options).parts))


def forge(data, *, codes=None, result=None, **fields):
    contents = container.read(data, "original")
    manifest = structs.replace(contents.manifest, **fields)
    codes = contents.codes if codes is None else codes
    return memoryview(b"".join(container.write(contents.base, result or contents.result, manifest, codes)))


def save(folder, weights, shards=None, metadata=None, **files):
    """A model folder. `shards` gives the tensors of each file, and brings an index."""
    folder.mkdir()
    for name, names in (shards or {"model.safetensors": weights}).items():
        (folder / name).write_bytes(b"".join(tensors.serialise({key: weights[key] for key in names}, metadata or {})))
    if shards:
        index = {"weight_map": {key: name for name, names in shards.items() for key in names}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def listing(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}

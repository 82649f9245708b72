"""The hash that names a set of weights, however they are sharded or stored."""

import xxhash
from msgspec import msgpack

from rollbook.pipeline.weights.tensors import Weights


def digest(weights: Weights) -> str:
    entries = [(name, t.dtype, t.shape, xxhash.xxh3_128_digest(t.data.data)) for name, t in sorted(weights.items())]
    return xxhash.xxh3_128_hexdigest(msgpack.encode(entries))

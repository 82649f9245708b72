"""The hash that names a set of weights, however they are sharded or stored.

It is xxh3-128 over the tensors' descriptions and the xxh3-128 of each piece, so pieces can be hashed in any order.
"""

from collections.abc import Iterable

import numpy as np
import xxhash
from msgspec import msgpack
from numpy.typing import NDArray

from rollbook.pipeline.weights import chunks, tensors, workers
from rollbook.pipeline.weights.chunks import Chunk
from rollbook.pipeline.weights.tensors import Spec, Weights

LONGEST_SHORT_INPUT = 240  # xxh3 has other formulas up to here


class Hash:
    def __init__(self, specs: tuple[Spec, ...]) -> None:
        self._specs = specs
        self._pieces: dict[int, bytes] = {}

    def add(self, chunk: Chunk, data: list[NDArray[np.uint8]], known: NDArray[np.uint64] | None = None) -> None:
        """`known` has the hashes' halves from a kernel, which leaves out the shortest pieces."""
        hashes = b"" if known is None else known.byteswap().tobytes()
        for i, piece in enumerate(chunk.pieces):
            if hashes and len(data[i]) > LONGEST_SHORT_INPUT:
                self._pieces[piece.number] = hashes[16 * i : 16 * i + 16]
            else:
                self._pieces[piece.number] = xxhash.xxh3_128_digest(data[i].data)

    def finish(self) -> str:
        pieces = map(self._pieces.__getitem__, range(len(self._pieces)))
        return xxhash.xxh3_128_hexdigest(b"".join([msgpack.encode(self._specs), *pieces]))


def digest(weights: Weights, *, threads: int | None = None) -> str:
    specs = tensors.specs(weights)
    result = Hash(specs)

    def work(jobs: Iterable[Chunk]) -> None:
        for chunk in jobs:
            result.add(chunk, chunk.of(weights))

    workers.share(chunks.plan(specs, frozenset()), work, threads)
    return result.finish()

"""How weights are cut up. Both ends of a delta work this out from names, dtypes and shapes, so it is never sent.

A piece is a slice of one tensor, and is hashed alone. A chunk is a run of pieces of one
dtype, and is coded alone. Small tensors share a chunk, so that they do not each pay for a header.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollbook.pipeline.weights.tensors import BITS, Spec, Weights
from rollbook.schemas.errors import InputError

PIECE_BYTES = 1 << 22
CHUNK_WORDS = 1 << 22
_CHUNK_BYTES = 1 << 23


class Piece(Struct, frozen=True):
    number: int  # its place in the hash
    name: str
    start: int  # in bytes
    end: int

    def of(self, weights: Weights) -> NDArray[np.uint8]:
        """Kernels trust the size of what this returns."""
        data = weights[self.name].data[self.start : self.end]
        if data.shape != (self.end - self.start,) or data.strides != (1,):
            raise InputError(f"tensor {self.name} is not a flat array of as many bytes as its shape needs")
        return data


class Chunk(Struct):
    dtype: str
    fresh: bool  # the base has nothing to compare it with
    pieces: list[Piece]
    size: int = 0  # in bytes

    def of(self, weights: Weights) -> list[NDArray[np.uint8]]:
        return [piece.of(weights) for piece in self.pieces]


def word(dtype: str) -> np.dtype[Any]:
    """The unit of change: an element, except for dtypes narrower than a byte or wider than four."""
    return np.dtype(f"u{min(max(BITS[dtype] // 8, 1), 4)}")


def fresh(old: tuple[Spec, ...], new: tuple[Spec, ...]) -> frozenset[str]:
    """The new tensors for which there is no old one with the same name, dtype and size."""
    if old == new:
        return frozenset()
    comparable = {(spec.name, spec.dtype, spec.size) for spec in old}
    return frozenset(spec.name for spec in new if (spec.name, spec.dtype, spec.size) not in comparable)


@functools.lru_cache(maxsize=2)  # every version of a run has the same plan
def plan(specs: tuple[Spec, ...], fresh: frozenset[str]) -> list[Chunk]:
    chunks: list[Chunk] = []
    room = 0
    for spec, pieces in sorted(_pieces(specs), key=lambda pair: pair[0].name in fresh):
        kind, capacity = (spec.dtype, spec.name in fresh), min(CHUNK_WORDS * word(spec.dtype).itemsize, _CHUNK_BYTES)
        if spec.size > room or kind != (chunks[-1].dtype, chunks[-1].fresh):
            room = 0
        for piece in pieces:
            if not room:
                chunks.append(Chunk(*kind, []))
                room = capacity
            chunks[-1].pieces.append(piece)
            chunks[-1].size += piece.end - piece.start
            room -= piece.end - piece.start
        if spec.size > capacity:  # its chunks are its own, so a tied copy of it gives the same ones
            room = 0
    return chunks


def _pieces(specs: tuple[Spec, ...]) -> Iterator[tuple[Spec, list[Piece]]]:
    first = 0
    for spec in specs:
        if size := spec.size:
            starts = enumerate(range(0, size, PIECE_BYTES), first)
            pieces = [Piece(number, spec.name, start, min(start + PIECE_BYTES, size)) for number, start in starts]
            first += len(pieces)
            yield spec, pieces

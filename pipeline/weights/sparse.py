"""The changes in one chunk, coded given the old weights' exponents.

An optimiser's step is about the same size for every weight, while the spacing of floats doubles with the exponent.
So the exponent, which the receiver has, predicts whether a weight changes and by how much. For each class of
exponents, the code holds the gaps between changes among the weights of that class, then their sizes and signs.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import uint64 as unsigned

from rollbook.pipeline.weights import integers, tiles
from rollbook.pipeline.weights.chunks import CHUNK_WORDS, word
from rollbook.pipeline.weights.simd import Array, inner, kernel, signed
from rollbook.pipeline.weights.tiles import CLASSES, Changes

# The exponent's shift and mask. Other dtypes have one class.
_EXPONENTS = {
    "BF16": (7, 0xFF),
    "F16": (10, 0x1F),
    "F32": (23, 0xFF),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ"], (3, 0xF)),
    **dict.fromkeys(["F8_E5M2", "F8_E5M2FNUZ"], (2, 0x1F)),
}
_HIGHEST_WINDOW = 256 - CLASSES
_SAMPLES = 64
_MOST_BYTES_A_CHANGE, _MOST_HEADER_BYTES = 10, 512

Log = Iterator[tuple[Array | slice, Array]]  # for each piece: the places that changed, and what they held


class Coder:
    """One thread's buffers for chunks of one dtype. Memory that sparse changes do not reach is never touched."""

    def __init__(self, dtype: str) -> None:
        self._word = word(dtype)
        self._field = _EXPONENTS.get(dtype, (0, 0))
        self._index = tuple(tiles.new_index(self._word))
        self._classes = np.empty(CHUNK_WORDS, np.uint8)
        self._ranks, self._steps = np.empty(CHUNK_WORDS, np.uint32), np.empty(CHUNK_WORDS, np.uint32)

    def encode(self, old: list[Array], new: list[Array]) -> tuple[bytes, int, Array]:
        """A chunk's code, its number of changes, and the hash of each new piece."""
        sample = np.frombuffer(max(old, key=len).data.toreadonly(), self._word)
        lowest = _lowest_exponent(sample, *self._field, np.zeros(256, np.int64))
        changes, digests = self._changes(), np.empty((len(new), 2), np.uint64)
        n = tiles.find_changes(
            tiles.spans(old), tiles.spans(new), (*self._field, lowest), self._index, changes, digests
        )
        out = np.empty(_MOST_BYTES_A_CHANGE * n + _MOST_HEADER_BYTES, np.uint8)
        out[0] = lowest
        bits = _pack(changes, n, 8 * self._word.itemsize, _spare(n), out)
        return out[: (bits + 7) // 8].tobytes(), n, digests

    def decode(self, code: memoryview, n: int, pieces: list[Array]) -> tuple[Log, Array] | None:
        """Make `n` changes in place, and return them and the hash of each piece. A malformed code changes nothing."""
        if not code or code[0] > _HIGHEST_WINDOW or n > min(CHUNK_WORDS, 8 * len(code)):
            return None
        changes = self._changes()
        padded = np.frombuffer(b"".join([code, bytes(integers.PADDING_BYTES)]), np.uint8)
        if (_unpack(padded, changes, n, _spare(n)) + 7) // 8 != len(code):
            return None
        log = np.empty(n, np.uint32), np.empty(n, self._word), np.empty(len(pieces), np.int64)
        digests = np.empty((len(pieces), 2), np.uint64)
        tiles.make_changes(tiles.spans(pieces), (*self._field, code[0]), self._index, changes, log, digests)
        return _by_piece(*log), digests

    def _changes(self) -> tuple[Array, ...]:
        return self._classes, self._ranks, self._steps, *np.zeros((3, CLASSES), np.int64)


def _spare(n: int) -> Array:
    return np.empty(2 * n + 3 * CLASSES, np.uint32)


def _by_piece(where: Array, was: Array, ends: Array) -> Log:
    for start, end in itertools.pairwise([0, *ends]):
        yield where[start:end], was[start:end]


@kernel
def _lowest_exponent(words: Array, shift: int, mask: int, histogram: Array) -> int:
    """Place the window so that about a tenth of the weights lie in its top class or above."""
    for i in range(_SAMPLES):
        histogram[(words[(len(words) - 1) * i // (_SAMPLES - 1)] >> shift) & mask] += 1
    top, above = 255, histogram[255]
    while top >= CLASSES and 10 * above <= _SAMPLES - histogram[0]:
        top -= 1
        above += histogram[top]
    return top + 1 - CLASSES


@kernel
def _pack(changes: Any, n: int, bits: int, spare: Array, out: Array) -> int:
    changes = Changes(*changes)
    counts, gaps, sizes = spare[:CLASSES], spare[CLASSES : CLASSES + n], spare[CLASSES + n :]
    for group in range(CLASSES):
        counts[group] = changes.seen[group] = 0
    for i in range(n):
        counts[changes.classes[i]] += 1
    _divide(counts, changes)
    for i in range(n):
        group, rank = changes.classes[i], changes.ranks[i]
        slot = unsigned(changes.next[group])
        gaps[slot], sizes[slot] = rank - changes.seen[group], changes.steps[i]
        changes.seen[group], changes.next[group] = rank + 1, slot + unsigned(1)
    start, at = 0, integers.write(out, signed(8), counts, changes.ranks)
    for end in changes.ends:
        if end > start:
            at = integers.write(out, at, gaps[start:end], changes.ranks)
            at = _write_signs(out, at, sizes[start:end], bits)
            at = integers.write(out, at, sizes[start:end], changes.ranks)
        start = end
    return at


@kernel
def _unpack(data: Array, changes: Any, n: int, spare: Array) -> int:
    changes = Changes(*changes)
    at = integers.read(data, signed(8), spare[:CLASSES], spare[CLASSES:])
    if _divide(spare, changes) != n:
        return integers.FAILED
    for group in range(CLASSES):
        start, end = changes.next[group], changes.ends[group]
        if end > start:
            ranks, steps = changes.ranks[start:end], changes.steps[start:end]
            signs = integers.read(data, at, ranks, spare)
            at = integers.read(data, signs + len(steps), steps, spare)
            _read_signs(data, signs, steps)
            if not integers.undo_gaps(ranks, CHUNK_WORDS):
                return integers.FAILED
    return at


@inner
def _divide(counts: Array, changes: Changes) -> int:
    """Give each class its share of the list of changes, and return the list's length."""
    end = 0
    for group in range(CLASSES):
        changes.next[group] = end
        end += signed(counts[group])
        changes.ends[group] = end
    return end


@inner
def _write_signs(out: Array, at: int, steps: Array, bits: int) -> int:
    """Leave each step as its size less one."""
    held = integers.resume(out, at)
    for start in range(0, len(steps), 32):
        some, signs = steps[start : start + 32], 0
        for i in range(len(some)):
            step = signed(some[i]) << (64 - bits) >> (64 - bits)
            some[i] = abs(step) - 1
            signs |= signed(step < 0) << i
        at, held = integers.put(out, at, held, signs, len(some))
    return at


@inner
def _read_signs(data: Array, at: int, steps: Array) -> None:
    for start in range(0, len(steps), 32):
        some, signs = steps[start : start + 32], integers.peek(data, at + start)
        for i in range(len(some)):
            some[i] = ~some[i] if signs >> i & 1 else some[i] + 1

"""Kernels that turn a weight's position into its rank among the weights of its class, and back.

A weight's class is its exponent, clamped to a window of 16. Work goes a tile at a time, so that it stays in the
fastest cache. A tile is 32 blocks of 8 words of 64 weights. Its index holds, for each word, the classes as four bit
planes, and how many weights of each class come before it. Words are stored in slots, the first word of every block
first, so that counting along a block is a sum of vectors and never across one.

Reading a tile waits on memory, so the same loop hashes and compares, a stretch at a time, for almost nothing.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as unsigned  # an unsigned index spares numba its test for a negative one

from rollbook.pipeline.weights import simd, xxh3
from rollbook.pipeline.weights.simd import Array, inner, kernel, load, popcount, routine, signed, store

CLASSES = 16
_WORD, _WORDS, _BLOCKS = 64, 8, 32
_SLOTS = _WORDS * _BLOCKS
_TILE = _WORD * _SLOTS
_STRETCH = 1024
_AHEAD = 4096  # how many weights early the cache is asked for them

Window = tuple[int, int, int]  # the exponent's shift and mask, and the exponent of class 0


class Index(NamedTuple):
    planes: Array  # by plane and slot
    before: Array  # by class and slot
    counts: Array  # by class
    tail: Array  # room for a last word that is not full
    found: Array  # for each change in the tile: its position, or its class and rank
    due: Array  # for each change in the tile: its number in the chunk
    hashed: Array  # the state of the piece's hash


class Changes(NamedTuple):
    """A chunk's changes. The encoder lists them by position, and the decoder by class."""

    classes: Array
    ranks: Array
    steps: Array  # the new bits less the old, wrapping
    seen: Array  # by class: weights in earlier tiles
    next: Array  # by class: the first change that has not been dealt with
    ends: Array  # by class: where its changes end


def new_index(word: np.dtype[Any]) -> Index:
    return Index(
        np.empty(4 * _SLOTS, np.int64),
        np.empty(CLASSES * _SLOTS, np.uint16),
        np.empty(CLASSES, np.int64),
        np.empty(_WORD, word),
        np.empty(_TILE + 2, np.uint32),
        np.empty(_TILE, np.uint32),
        np.empty(8, np.int64),
    )


def spans(pieces: list[Array]) -> Array:
    """The address and size of each piece, so that one call covers a chunk. The caller keeps the pieces alive."""
    return np.array([(address(piece), piece.nbytes) for piece in pieces], np.int64)


@simd.brief  # several times quicker than asking numpy
def address(data: Array) -> int:
    return data.ctypes.data


@kernel
def find_changes(olds: Array, news: Array, window: Window, index: Any, changes: Any, digests: Array) -> int:
    """List the changes between two chunks, hash each new piece, and return the number of changes."""
    index, changes, n = Index(*index), Changes(*changes), 0
    for piece in range(len(olds)):
        old = simd.array_at(olds[piece, 0], olds[piece, 1], index.tail)
        new = simd.array_at(news[piece, 0], news[piece, 1], index.tail)
        octets = simd.array_at(news[piece, 0], news[piece, 1], np.uint8)
        xxh3.begin(index.hashed)
        for start in range(0, len(old), _TILE):
            was, now, found = old[start : start + _TILE], new[start : start + _TILE], 0
            for at in range(0, len(was), _STRETCH):
                _slice(was, at, window, index)
                found = _compare(was, now, at, index.found, found)
                xxh3.absorb(index.hashed, octets, (start + at) * new.itemsize, (start + at + _STRETCH) * new.itemsize)
            _count(index, len(was))
            n = _record(was, now, index.found[:found], window, index, changes, n)
        xxh3.finish(index.hashed, octets, digests[piece])
    return n


@kernel
def make_changes(pieces: Array, window: Window, index: Any, changes: Any, log: Any, digests: Array) -> None:
    """Change a chunk in place and hash each piece. `log` gets each position, its old value, and where each piece ends.

    Any ranks that rise within their class are safe: one is used only in the tile that has such a weight.
    """
    index, changes, (where, was, ends), n = Index(*index), Changes(*changes), log, 0
    for piece in range(len(pieces)):
        values = simd.array_at(pieces[piece, 0], pieces[piece, 1], index.tail)
        octets = simd.array_at(pieces[piece, 0], pieces[piece, 1], np.uint8)
        xxh3.begin(index.hashed)
        hashed = -_TILE * values.itemsize  # the hash runs a tile behind, where the changes have been made
        for start in range(0, len(values), _TILE):
            tile = values[start : start + _TILE]
            for at in range(0, len(tile), _STRETCH):
                _slice(tile, at, window, index)
                xxh3.absorb(index.hashed, octets, hashed, hashed + _STRETCH * values.itemsize)
                hashed += _STRETCH * values.itemsize
            _count(index, len(tile))
            n += _patch(values, start, index, changes, where[n:], was[n:])
        xxh3.absorb(index.hashed, octets, hashed, len(octets))
        xxh3.finish(index.hashed, octets, digests[piece])
        ends[piece] = n


@inner
def _record(old: Array, new: Array, found: Array, window: Window, index: Index, changes: Changes, n: int) -> int:
    shift, mask, lowest = window
    for i in range(len(found)):
        at, change = found[i], unsigned(n + i)
        group = min(max(((old[at] >> shift) & mask) - lowest, 0), CLASSES - 1)
        changes.classes[change], changes.steps[change] = group, new[at] - old[at]
        changes.ranks[change] = changes.seen[group] + _rank(index, group, at)
    for group in range(CLASSES):
        changes.seen[group] += index.counts[group]
    return n + len(found)


@inner
def _patch(values: Array, start: int, index: Index, changes: Changes, where: Array, was: Array) -> int:
    n = 0
    for group in range(CLASSES):
        seen, change, end = changes.seen[group], changes.next[group], changes.ends[group]
        limit = seen + index.counts[group]
        while change < end and changes.ranks[unsigned(change)] < limit:
            index.found[unsigned(n)] = group * _TILE + changes.ranks[unsigned(change)] - seen
            index.due[unsigned(n)] = change
            change, n = change + 1, n + 1
        changes.seen[group], changes.next[group] = limit, change
    for i in range(n):  # short loops let the processor work on several changes at once
        where[i] = start + _select(index, index.found[i] // _TILE, index.found[i] % _TILE)
    for i in range(n):
        was[i] = values[where[i]]
        values[where[i]] = was[i] + changes.steps[index.due[i]]
    return n


@inner
def _slice(tile: Array, start: int, window: Window, index: Index) -> None:
    """Fill in the planes for one stretch."""
    if start + _STRETCH <= len(tile):
        for word in range(_STRETCH // _WORD):
            simd.prefetch(tile, start + word * _WORD + _AHEAD)
            _slice_word(load(tile, start + word * _WORD, _WORD), start // _WORD + word, window, index.planes)
        return
    for at in range(start, len(tile), _WORD):
        for i in range(_WORD):
            index.tail[i] = tile[at + i] if at + i < len(tile) else 0
        _slice_word(load(index.tail, 0, _WORD), at // _WORD, window, index.planes)


@inner
def _slice_word(weights: Any, word: int, window: Window, planes: Array) -> None:
    shift, mask, lowest = window
    groups = simd.clamp(simd.low_bytes(weights >> shift) & mask, lowest, lowest + CLASSES - 1) - lowest
    for plane in range(4):
        planes[unsigned(plane * _SLOTS + _slot(word))] = (groups & (1 << plane)) != 0


@inner
def _compare(old: Array, new: Array, start: int, found: Array, n: int) -> int:
    """Append the positions in one stretch that differ, after the `n` so far."""
    end = min(start + _STRETCH, len(old))
    for at in range(start, end & -_WORD, _WORD):
        simd.prefetch(new, at + _AHEAD)
        differing = unsigned(load(old, at, _WORD) != load(new, at, _WORD))
        after = n + signed(popcount(differing))
        while True:  # two at a time, wanted or not, which keeps the branch predictable
            for _ in range(2):
                found[unsigned(n)] = at + simd.trailing_zeros(differing)
                differing &= differing - unsigned(1)
                n += 1
            if not differing:
                break
        n = after
    for at in range(end & -_WORD, end):
        found[n] = at
        n += old[at] != new[at]
    return n


@routine
def _count(index: Index, size: int) -> None:
    """Finish the index from the planes. A short tile is filled out with class 0, after all of its real weights."""
    planes = index.planes
    for word in range(-(-size // _WORD), _SLOTS):
        for plane in range(4):
            planes[plane * _SLOTS + _slot(word)] = 0
    for slot in range(0, _SLOTS, 8):
        first, second = load(planes, slot, 8), load(planes, _SLOTS + slot, 8)
        third, fourth = load(planes, 2 * _SLOTS + slot, 8), load(planes, 3 * _SLOTS + slot, 8)
        for group in range(CLASSES):
            store(index.before, group * _SLOTS + slot, popcount(_members(first, second, third, fourth, group)))
    for group in range(CLASSES):
        index.counts[group] = _accumulate(index.before, group * _SLOTS)
    index.counts[0] -= _TILE - size


@inner
def _slot(word: int) -> int:
    return (word & 7) * _BLOCKS + (word >> 3)


@inner
def _members(first: Any, second: Any, third: Any, fourth: Any, group: int) -> Any:
    """From the four planes, a bit for each weight that is in the class."""
    low = (first ^ ((group & 1) - 1)) & (second ^ ((group >> 1 & 1) - 1))
    return low & ((third ^ ((group >> 2 & 1) - 1)) & (fourth ^ ((group >> 3) - 1)))


@inner
def _members_at(planes: Array, slot: int, group: int) -> Any:
    first, second = planes[unsigned(slot)], planes[unsigned(_SLOTS + slot)]
    return _members(first, second, planes[unsigned(2 * _SLOTS + slot)], planes[unsigned(3 * _SLOTS + slot)], group)


@inner
def _accumulate(counts: Array, start: int) -> Any:
    """Replace one class's count in each word by its count in all earlier words, and return its total."""
    last = counts[start + _SLOTS - 1]
    blocks = load(counts, start, _BLOCKS)
    for word in range(1, _WORDS):
        blocks = blocks + load(counts, start + word * _BLOCKS, _BLOCKS)
    earlier = simd.running_total(blocks) - blocks
    for word in range(_WORDS):
        here = load(counts, start + word * _BLOCKS, _BLOCKS)
        store(counts, start + word * _BLOCKS, earlier)
        earlier = earlier + here
    return counts[start + _SLOTS - 1] + last


@inner
def _rank(index: Index, group: int, at: int) -> Any:
    slot = _slot(at >> 6)
    earlier = _members_at(index.planes, slot, group) & ~(-1 << (at & 63))
    return index.before[unsigned(group * _SLOTS + slot)] + popcount(earlier)


@inner
def _select(index: Index, group: int, rank: int) -> Any:
    row = group * _SLOTS
    block = popcount(load(index.before, row, _BLOCKS) <= rank) - 1
    word = 0
    for later in range(1, _WORDS):
        word += index.before[unsigned(row + later * _BLOCKS + block)] <= rank
    slot = word * _BLOCKS + block
    rest = simd.drop_set_bits(_members_at(index.planes, slot, group), rank - index.before[unsigned(row + slot)])
    return (block * _WORDS + word) * _WORD + simd.trailing_zeros(rest)

"""XXH3-128 for kernels, so that a tile is hashed while it is in the fastest cache, and without the GIL.

This is the specification's path for inputs over 240 bytes, with the default secret. The library hashes the rest.
"""

from typing import Any

import numpy as np
from numpy import uint64 as unsigned  # numba may assume that signed arithmetic never wraps

from rollbook.pipeline.weights import simd
from rollbook.pipeline.weights.hashing import LONGEST_SHORT_INPUT
from rollbook.pipeline.weights.simd import Array, inner, load_word, load_words, routine

_STRIPE, _STRIPES = 64, 16
_BLOCK = _STRIPE * _STRIPES
_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
        "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
        "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_PRIME32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIME64 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_INITIAL = np.array([_PRIME32[2], *_PRIME64[:4], _PRIME32[1], _PRIME64[4], _PRIME32[0]], np.uint64)
_LOW = 0xFFFFFFFF


@inner
def begin(state: Array) -> None:
    simd.store(state, 0, simd.load(_INITIAL, 0, 8))


@inner
def absorb(state: Array, data: Array, start: int, end: int) -> None:
    """Take in what there is of `data[start:end]`. Calls must follow one another, at multiples of 1,024 bytes."""
    lanes = simd.load(state, 0, 8)
    for block in range(max(start, 0), min(end, len(data) - _BLOCK), _BLOCK):
        lanes = _add_stripes(lanes, data, block, _STRIPES)
        lanes = (lanes ^ (lanes >> 47) ^ load_words(_SECRET, 128)) * _PRIME32[0]
    simd.store(state, 0, lanes)


@routine
def finish(state: Array, data: Array, digest: Array) -> None:
    """Put the hash's high and low halves in `digest`."""
    size = len(data)
    if size > LONGEST_SHORT_INPUT:
        block = (size - 1) & -_BLOCK
        lanes = _add_stripes(simd.load(state, 0, 8), data, block, (size - 1 - block) // _STRIPE)
        last = load_words(data, size - _STRIPE)
        simd.store(state, 0, lanes + simd.swap_pairs(last) + _product(last ^ load_words(_SECRET, 121)))
        digest[0] = _merge(state, 117, ~(unsigned(size) * _INITIAL[2]))
        digest[1] = _merge(state, 11, unsigned(size) * _INITIAL[1])


@inner
def _add_stripes(lanes: Any, data: Array, start: int, count: int) -> Any:
    total = lanes ^ lanes
    for stripe in range(count):
        words = load_words(data, start + stripe * _STRIPE)
        lanes, total = lanes + _product(words ^ load_words(_SECRET, 8 * stripe)), total + words
    return lanes + simd.swap_pairs(total)


@inner
def _product(keyed: Any) -> Any:
    return (keyed & _LOW) * (keyed >> 32)


@inner
def _merge(state: Array, key: int, result: Any) -> Any:
    for pair in range(4):
        left = state[2 * pair] ^ load_word(_SECRET, key + 16 * pair)
        result += unsigned(simd.folded_product(left, state[2 * pair + 1] ^ load_word(_SECRET, key + 16 * pair + 8)))
    result = (result ^ (result >> unsigned(37))) * unsigned(0x165667919E3779F9)
    return result ^ (result >> unsigned(32))

"""Sequences of 32-bit numbers as bits, close to their entropy when they are geometric and tolerably when not.

A run is a Rice or an Exp-Golomb code, whichever is shorter. All its unary parts come before all its binary parts, so
neither loop waits for the other. A sequence that is mostly zeros is two runs: where the others are, and what they are.
Places are counted in bits, lowest first. Reading any bytes is safe: a bad sequence gives a place past the data's end.
"""

from numpy import uint64 as unsigned

from rollbook.pipeline.weights.simd import (
    Array,
    bit_length,
    inner,
    load_word,
    routine,
    signed,
    store_word,
    trailing_zeros,
)

PADDING_BYTES = 8  # bits are moved eight bytes at a time, so a buffer needs this many after its last
FAILED = 1 << 40
_MOST_BITS = 48  # in one move


@routine
def write(out: Array, at: int, values: Array, spare: Array) -> int:
    """Write under 36 bits a value, and 60 more. `values` is overwritten, and `spare` must be as long."""
    nonzero = 0
    for i in range(len(values)):
        nonzero += values[i] != 0
    sparse = 8 * nonzero < 3 * len(values)
    at, held = put(out, at, resume(out, at), signed(sparse), signed(1))
    if not sparse:
        return _write_run(out, at, values)
    width = bit_length(nonzero + 1) - 1  # Elias gamma, since there are usually none
    at, held = put(out, at, held, (2 * (nonzero - _ones(width)) + 1) << width, 2 * width + 1)
    n = last = 0
    for i in range(len(values) if nonzero else 0):
        if values[i]:
            spare[n], values[n] = i - last, values[i] - 1
            n, last = n + 1, i + 1
    return _write_run(out, _write_run(out, at, spare[:n]), values[:n])


@routine
def read(data: Array, at: int, values: Array, spare: Array) -> int:
    """Fill `values`. `spare` must be twice as long."""
    if not peek(data, at) & 1:
        return _read_run(data, at + 1, values)
    width = trailing_zeros(peek(data, at + 1) | 1 << 24)
    n = (peek(data, at + 2 + width) & _ones(width)) + _ones(width)
    if n > len(values):
        return FAILED
    gaps, others = spare[:n], spare[n : 2 * n]
    at = _read_run(data, _read_run(data, at + 2 + 2 * width, gaps), others)
    if not undo_gaps(gaps, len(values)):
        return FAILED
    for i in range(len(values)):
        values[i] = 0
    for i in range(n):
        values[gaps[i]] = others[i] + 1
    return at


@inner
def undo_gaps(gaps: Array, limit: int) -> bool:
    """Turn gaps into rising positions, and say whether all lie below `limit`."""
    position = -1
    for i in range(len(gaps)):
        position += signed(gaps[i]) + 1
        gaps[i] = position
    return position < limit


@inner
def resume(out: Array, at: int) -> int:
    """The bits that are already in the byte where `at` falls, for `put`."""
    return signed(out[at >> 3]) & _ones(at & 7)


@inner
def put(out: Array, at: int, held: int, value: int, width: int) -> tuple[int, int]:
    held |= value << (at & 7)
    store_word(out, at >> 3, held)
    return at + width, held >> (((at & 7) + width) & 56)


@inner
def peek(data: Array, at: int) -> int:
    """The next 48 bits or more. Past the end, it reads the padding."""
    return signed(load_word(data, min(at >> 3, len(data) - PADDING_BYTES))) >> (at & 7)


@inner
def _ones(width: int) -> int:
    return (1 << width) - 1


@inner
def _choose(values: Array) -> tuple[bool, int]:
    """Whether Exp-Golomb beats Rice, and the winner's parameter."""
    n, total, lengths = len(values), 0, 0
    for i in range(n):
        total += signed(values[i])
        lengths += bit_length(values[i])
    rice = min(bit_length((2 * total + n) * 25 // (52 * n) | 1) - 1, 31)  # the best for a geometric source
    golomb = min(max((2 * lengths - n) // (2 * n), 0), 31)
    rice_bits, golomb_bits = n * (rice + 1), n * (-golomb - 1)
    for i in range(n):
        rice_bits += signed(values[i]) >> rice
        golomb_bits += 2 * bit_length(signed(values[i]) + (1 << golomb))
    return (True, golomb) if golomb_bits < rice_bits else (False, rice)


@routine
def _write_run(out: Array, at: int, values: Array) -> int:
    if not len(values):
        return at
    exponential, k = _choose(values)
    at, held = put(out, at, resume(out, at), 2 * k + exponential, signed(6))
    for i in range(len(values)):
        value = signed(values[i])
        zeros = bit_length(value + (1 << k)) - 1 - k if exponential else value >> k
        while zeros >= _MOST_BITS:
            at, held = put(out, at, held, signed(0), signed(_MOST_BITS))
            zeros -= _MOST_BITS
        at, held = put(out, at, held, 1 << zeros, zeros + 1)
    for i in range(len(values) if exponential or k else 0):
        value = signed(values[i]) + (1 << k)
        width = bit_length(value) - 1 if exponential else k
        at, held = put(out, at, held, value & _ones(width), width)
    return at


@routine
def _read_run(data: Array, at: int, values: Array) -> int:
    if not len(values):
        return at
    exponential, k = peek(data, at) & 1, peek(data, at) >> 1 & 31
    at = _read_unary(data, at + 6, values)
    if exponential:
        for i in range(len(values)):
            width = min(signed(values[i]) + k, 32)
            values[i] = (peek(data, at) & _ones(width)) + (1 << width) - (1 << k)
            at += width
    elif k:
        for i in range(len(values)):
            values[i] = signed(values[i]) << k | peek(data, at) & _ones(k)
            at += k
    return at


@inner
def _read_unary(data: Array, at: int, values: Array) -> int:
    n, start = 0, at
    while start < 8 * len(data):
        ones = peek(data, start) & _ones(signed(_MOST_BITS))
        while ones:
            one = start + signed(trailing_zeros(ones))
            values[unsigned(n)] = one - at
            n, at, ones = n + 1, one + 1, ones & (ones - 1)
            if n == len(values):
                return at
        start += _MOST_BITS
    return FAILED

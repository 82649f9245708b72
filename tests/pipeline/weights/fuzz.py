"""Feeds the decoder damaged deltas whose checksums are right. Run with NUMBA_BOUNDSCHECK=1 and a cache of its own.

    python -m tests.pipeline.weights.fuzz ROUNDS DTYPE...

A read or write outside a buffer raises IndexError. The last line counts how each delta ended.
"""

import json
import sys
from collections import Counter

import numpy as np
import xxhash

from rollbook.pipeline.weights import container, delta, integers, simd, tensors
from rollbook.pipeline.weights.container import Coding, Entry
from rollbook.pipeline.weights.hashing import digest
from rollbook.schemas.errors import RollbookError
from tests.pipeline.weights.cases import bits, file, forge, tensor, versions


@simd.kernel
def _load_last(data):
    return simd.load_word(data, len(data) - integers.PADDING_BYTES + 1)


def _mutate(random, data):
    data, at = bytearray(data), random.integers(len(data) if random.random() < 0.7 else min(len(data), 40))
    match random.integers(8):
        case 0:
            del data[at:]
        case 1:
            data[at : at + random.integers(30)] = random.bytes(random.integers(30))
        case 2:
            data[at : at + 20] = bytes([random.choice([0, 0xFF])]) * 20
        case _:
            data[at] ^= 1 << random.integers(8)
    return bytes(data)


def _damage(random, data):
    contents = container.read(data, "original")
    if random.random() < 0.2:  # the header and the manifest
        body, at = bytearray(data[:-16]), random.choice([random.integers(400), -1 - random.integers(12)])
        body[at % len(body)] = random.integers(256)
        return memoryview(bytes(body) + xxhash.xxh3_128_digest(body))
    code, changed = _mutate(random, contents.codes[0]), contents.manifest.chunks[0].changed
    changed = changed if random.random() < 0.9 else int(random.integers(2 * changed))
    coding = Coding.SPARSE if random.random() < 0.97 else Coding(random.integers(4))
    return forge(data, chunks=[Entry(coding, changed, len(code))], codes=[code])


def _pairs(dtype):
    for rate, sizes in (1e-5, [20_004, 4, 16_384]), (1e-3, [1028, 64]), (3e-2, [300]):
        pair = versions({str(i): size for i, size in enumerate(sizes)}, rate=rate)
        yield [{name: tensor(dtype, t.data) for name, t in side.items()} for side in pair]


def fuzz(rounds, dtype, outcomes):
    random = np.random.default_rng(0)
    for old, new in _pairs(dtype):
        data, base = file(old, new), digest(old)
        for damaged in [data, *(_damage(random, data) for _ in range(rounds))]:
            weights, expected, outcome = tensors.copy(old), new, "applied"
            try:
                delta.apply(weights, damaged, "delta", base=base)
            except RollbookError as error:
                expected, outcome = old, "wrong result" if "does not give" in str(error) else "malformed"
            assert bits(weights) == bits(expected)
            outcomes[outcome] += 1


if __name__ == "__main__":
    counts = Counter()
    try:
        _load_last(np.zeros(16, np.uint8))
    except IndexError:
        counts["bounds are checked"] = 1
    for each in sys.argv[2:]:
        fuzz(int(sys.argv[1]), each, counts)
    print(json.dumps(counts))

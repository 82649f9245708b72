"""What other systems send: XOR with zstd and xxh3, as slime does, and an index with a value, as verl does.

Both work on 1 MiB slices in reused buffers, which is quicker than a tensor at a time and shares out evenly.
"""

import numpy as np
import xxhash
import zstandard

from rollbook.pipeline.weights import workers
from rollbook.pipeline.weights.tensors import BITS, Weights

SLICE = 1 << 20


def _slices(weights: Weights) -> list[tuple[str, slice]]:
    return [(name, slice(at, at + SLICE)) for name, t in weights.items() for at in range(0, len(t.data), SLICE)]


def xor_encode(old: Weights, new: Weights, threads: int) -> list[tuple]:
    records = []

    def work(jobs):
        compressor, buffer = zstandard.ZstdCompressor(level=1), np.empty(SLICE, np.uint8)
        for name, part in jobs:
            after = new[name].data[part]
            mask = np.bitwise_xor(old[name].data[part], after, out=buffer[: len(after)])
            checksum = xxhash.xxh3_128_digest(after)
            records.append((name, part, compressor.compress(mask), checksum))

    workers.share(_slices(new), work, threads)
    return records


def xor_apply(weights: Weights, records: list[tuple], threads: int) -> None:
    def work(jobs):
        decompressor, buffer = zstandard.ZstdDecompressor(), np.empty(SLICE, np.uint8)
        for name, part, code, checksum in jobs:
            data = weights[name].data[part]
            mask = buffer[: len(data)]
            decompressor.stream_reader(code).readinto(mask)
            np.bitwise_xor(data, mask, out=data)
            if xxhash.xxh3_128_digest(data) != checksum:
                raise ValueError(f"{name} does not match its hash")

    workers.share(records, work, threads)


def plain_xor_encode(old: Weights, new: Weights, threads: int) -> list[tuple]:
    """The same format made the plain way: a tensor at a time, in new buffers."""
    records = []

    def work(names):
        for name in names:
            code = zstandard.compress(old[name].data ^ new[name].data, 1)
            records.append((name, code, xxhash.xxh3_128_digest(new[name].data)))

    workers.share(_largest_first(new), work, threads)
    return records


def plain_xor_apply(weights: Weights, records: list[tuple], threads: int) -> None:
    def work(jobs):
        for name, code, checksum in jobs:
            data = weights[name].data
            data ^= np.frombuffer(zstandard.decompress(code), np.uint8)
            if xxhash.xxh3_128_digest(data) != checksum:
                raise ValueError(f"{name} does not match its hash")

    workers.share(sorted(records, key=lambda record: -len(weights[record[0]].data)), work, threads)


def _largest_first(weights: Weights) -> list[str]:
    return sorted(weights, key=lambda name: -len(weights[name].data))


def xor_size(records: list[tuple]) -> int:
    """Compressed bytes alone: no names, hashes or container."""
    return sum(len(code) for _, _, code, _ in records)


def index_encode(old: Weights, new: Weights, threads: int) -> list[tuple]:
    records = []

    def work(jobs):
        for name, part in jobs:
            word = f"u{BITS[new[name].dtype] // 8}"
            after = new[name].data[part].view(word)
            where = np.flatnonzero(old[name].data[part].view(word) != after)
            records.append((name, part, where.astype(np.int32), after[where], xxhash.xxh3_128_digest(after)))

    workers.share(_slices(new), work, threads)
    return records


def index_apply(weights: Weights, records: list[tuple], threads: int) -> None:
    def work(jobs):
        for name, part, where, values, checksum in jobs:
            data = weights[name].data[part].view(values.dtype)
            data[where] = values
            if xxhash.xxh3_128_digest(data) != checksum:
                raise ValueError(f"{name} does not match its hash")

    workers.share(records, work, threads)


def index_size(records: list[tuple]) -> int:
    return sum(where.nbytes + values.nbytes for _, _, where, values, _ in records)

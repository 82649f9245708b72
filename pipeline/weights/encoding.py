"""The sender's side of a delta: each chunk in whichever coding is shorter, hashed while it is in the cache."""

import functools
import mmap
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash
import zstandard

from rollbook.pipeline.weights import sparse, workers
from rollbook.pipeline.weights.chunks import Chunk, word
from rollbook.pipeline.weights.container import Coding, Entry
from rollbook.pipeline.weights.hashing import Hash
from rollbook.pipeline.weights.simd import Array
from rollbook.pipeline.weights.tensors import Weights

ChunkProgress = Callable[[int], None]  # told of each chunk's bytes, from any thread
MEMORY_BYTES = 128 << 20  # code beyond this waits in a file


def encode_chunks(
    old: Weights,
    new: Weights,
    chunks: list[Chunk],
    result: Hash,
    threads: int | None,
    progress: ChunkProgress | None,
    scratch: Path | None,
) -> tuple[list[Entry], list[bytes | memoryview]]:
    """An entry for each chunk, and the codes to store."""
    entries = [Entry(Coding.UNCHANGED)] * len(chunks)
    spool = _Spool(scratch)

    def work(numbers: Iterable[int]) -> None:
        coders = functools.lru_cache(1)(sparse.Coder)
        for number in numbers:
            entries[number], code = _encode(old, new, chunks[number], result, coders)
            spool.put(number, code)
            if progress:
                progress(chunks[number].size)

    try:
        workers.share(range(len(chunks)), work, threads)
        return entries, _without_repeats(entries, spool.codes())
    finally:
        spool.close()


def _encode(
    old: Weights, new: Weights, chunk: Chunk, result: Hash, coders: Callable[[str], sparse.Coder]
) -> tuple[Entry, bytes]:
    after, words = chunk.of(new), chunk.size // word(chunk.dtype).itemsize
    if chunk.fresh:
        result.add(chunk, after)
        code = _compress(after)
        return Entry(Coding.WHOLE, words, len(code)), code
    code, changed, hashes = coders(chunk.dtype).encode(chunk.of(old), after)
    result.add(chunk, after, hashes)
    if not changed:
        return Entry(Coding.UNCHANGED), b""
    dense = 4 * changed > words or 8 * len(code) > chunk.size
    if dense and len(whole := _compress(after)) < len(code):
        return Entry(Coding.WHOLE, changed, len(whole)), whole
    return Entry(Coding.SPARSE, changed, len(code)), code


def _compress(pieces: list[Array]) -> bytes:
    return zstandard.compress(b"".join(piece.data for piece in pieces), 1)


def _without_repeats(entries: list[Entry], codes: dict[int, bytes | memoryview]) -> list[bytes | memoryview]:
    """Turn each entry whose sparse code came earlier into a repeat, and return the codes that remain."""
    firsts: dict[int, int] = {}
    for number, entry in enumerate(entries):
        if entry.coding == Coding.SPARSE:
            first = firsts.setdefault(xxhash.xxh3_128_intdigest(codes[number]), number)
            if first != number:
                entries[number] = Entry(Coding.REPEAT, entry.changed, first)
                del codes[number]
    return [code for _, code in sorted(codes.items()) if code]


class _Spool:
    """Codes by chunk: in memory while they are few, and then in a nameless file."""

    def __init__(self, folder: Path | None) -> None:
        self._open = functools.cache(lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._lock = threading.Lock()
        self._held: dict[int, bytes] = {}
        self._spilled: dict[int, slice] = {}
        self._size = 0

    def put(self, number: int, code: bytes) -> None:
        with self._lock:
            self._size += len(code)
            if self._size <= MEMORY_BYTES or not code:
                self._held[number] = code
            else:
                start = self._open().tell()
                self._spilled[number] = slice(start, start + self._open().write(code))

    def codes(self) -> dict[int, bytes | memoryview]:
        if not self._spilled:
            return dict(self._held)
        self._open().flush()
        data = memoryview(mmap.mmap(self._open().fileno(), 0, access=mmap.ACCESS_READ))
        return {**self._held, **{number: data[place] for number, place in self._spilled.items()}}

    def close(self) -> None:
        if self._spilled:
            self._open().close()

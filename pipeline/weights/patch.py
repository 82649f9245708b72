"""The receiver's side of a delta: a file that has been checked against its base, and the ways to run it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from rollbook.pipeline.weights import chunks, container, sparse, tensors, workers
from rollbook.pipeline.weights.chunks import Chunk
from rollbook.pipeline.weights.container import Coding, Entry
from rollbook.pipeline.weights.hashing import Hash, digest
from rollbook.pipeline.weights.simd import Array
from rollbook.pipeline.weights.sparse import Log
from rollbook.pipeline.weights.tensors import Spec, Weights
from rollbook.schemas.errors import DamagedError, InputError

_ZSTD_MOST_GROWTH = 1 << 15  # a block of 128 KiB takes at least four bytes

# Given a chunk, its pieces' new bytes, and what changed in each. Called from any thread.
Sink = Callable[[Chunk, list[Array], Log], None]


class Patch:
    def __init__(
        self, weights: Weights, data: memoryview, name: str, *, base: str | None = None, threads: int | None = None
    ) -> None:
        self._contents = contents = container.read(data, name)
        self.old, self._name, self._threads = weights, name, threads
        self.manifest, self.result = contents.manifest, contents.result
        base = base or digest(weights, threads=threads)
        if base == contents.result != contents.base:
            raise InputError(f"{name} has already been applied to these weights")
        if base != contents.base:
            raise InputError(f"{name} applies to the weights with hash {contents.base!r}, but these have {base!r}")
        old = tensors.specs(weights)
        self.specs = self._new_specs(old)
        self.keeps_layout = self.specs == old
        self.fresh = chunks.fresh(old, self.specs)
        if sum(spec.size for spec in self.manifest.declared if spec.name in self.fresh) > _ZSTD_MOST_GROWTH * len(data):
            raise container.malformed(name, "it declares more than it could hold")
        self._chunks = chunks.plan(self.specs, self.fresh)
        if len(self._chunks) != len(self.manifest.chunks):
            raise container.malformed(name, "it has the wrong number of chunks")
        self._jobs = list(zip(self._chunks, self.manifest.chunks, contents.codes, strict=True))
        if any(chunk.fresh and entry.coding != Coding.WHOLE for chunk, entry, _ in self._jobs):
            raise container.malformed(name, "it leaves out a tensor that it adds")

    @property
    def log_bytes(self) -> int:
        """The room needed for every changed place and a value for each."""
        return sum(
            chunk.size if entry.coding == Coding.WHOLE else entry.changed * (4 + chunks.word(chunk.dtype).itemsize)
            for chunk, entry, _ in self._jobs
        )

    def run(self, sink: Sink | None = None, target: Weights | None = None) -> None:
        """Decode every chunk, and raise unless together they are the result.

        A `target` starts as the base and is changed in place. With none, each chunk is changed in a passing copy.
        """
        result = Hash(self.specs)

        def work(jobs: Iterable[tuple[Chunk, Entry, memoryview]]) -> None:
            coders = functools.lru_cache(1)(sparse.Coder)
            for chunk, entry, code in jobs:
                pieces = self._copies(chunk, entry) if target is None else chunk.of(target)
                log, hashes = self._decode(chunk, entry, code, pieces, coders)
                if sink:
                    sink(chunk, pieces, log)
                result.add(chunk, pieces, hashes)

        workers.share(self._jobs, work, self._threads)
        if result.finish() != self.result:
            raise DamagedError(f"{self._name} does not give the weights that it names; it or its base is damaged")

    def write(
        self, files: Mapping[Path, tuple[list[Spec], dict[str, str]]], progress: Callable[[int], None] | None = None
    ) -> None:
        """Write the result as safetensors files, each given its tensors and metadata. They are not synced."""
        places: dict[str, tuple[Path, int]] = {}
        for path, (specs, metadata) in files.items():
            header, offsets = tensors.lay_out(specs, metadata)
            path.write_bytes(header)
            places |= {name: (path, offset) for name, offset in offsets.items()}

        def sink(chunk: Chunk, pieces: list[Array], _: Log) -> None:
            for piece, data in zip(chunk.pieces, pieces, strict=True):
                path, offset = places[piece.name]
                with path.open("r+b") as file:
                    file.seek(offset + piece.start)
                    file.write(data.data)
            if progress:
                progress(chunk.size)

        self.run(sink)

    def _new_specs(self, old: tuple[Spec, ...]) -> tuple[Spec, ...]:
        if not self.manifest.removed and not self.manifest.declared:
            return old
        specs = {spec.name: spec for spec in (*old, *self.manifest.declared)}
        return tuple(sorted(specs[name] for name in specs.keys() - self.manifest.removed))

    def _copies(self, chunk: Chunk, entry: Entry) -> list[Array]:
        if entry.coding == Coding.WHOLE:
            return [np.empty(piece.end - piece.start, np.uint8) for piece in chunk.pieces]
        pieces = chunk.of(self.old)
        return pieces if entry.coding == Coding.UNCHANGED else [piece.copy() for piece in pieces]

    def _decode(
        self, chunk: Chunk, entry: Entry, code: memoryview, pieces: list[Array], coders: Callable[[str], sparse.Coder]
    ) -> tuple[Log, Array | None]:
        """Change a chunk's pieces, or raise before changing any. The sparse coder also hashes them."""
        if entry.coding == Coding.UNCHANGED:
            return iter([]), None
        if entry.coding == Coding.WHOLE:
            data = container.decompress(code, chunk.size, self._name)
            if len(data) == chunk.size:
                return _overwrite(pieces, data, chunk.dtype), None
        elif decoded := coders(chunk.dtype).decode(code, entry.changed, pieces):
            return decoded
        raise container.malformed(self._name, "a chunk cannot be decoded")


def _overwrite(pieces: list[Array], data: bytes, dtype: str) -> Log:
    log = [(slice(None), piece.copy().view(chunks.word(dtype))) for piece in pieces]
    rest = np.frombuffer(data, np.uint8)
    for piece in pieces:
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]
    return iter(log)

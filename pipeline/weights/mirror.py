"""A model folder on a host's own disk that follows a run's versions, for a server that loads weights from files.

After a kill at any point it reopens as exactly the old version or the new one. A delta is decoded and verified into
a redo log of places and new values, which is safe to replay twice, and only then written into the mapped file.
Nothing records which version the folder holds: opening it hashes it. So the weights need no sync after a patch, and
whatever a power cut leaves has a hash that names no version, which the caller meets with `reset`.
"""

import mmap
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import IO, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import Struct, msgpack

from rollbook.infra.locks import lock
from rollbook.infra.store import FileStore
from rollbook.pipeline.weights import chunks, folders, tensors
from rollbook.pipeline.weights.chunks import Chunk
from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.patch import Patch
from rollbook.pipeline.weights.simd import Array
from rollbook.pipeline.weights.sparse import Log
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.errors import DamagedError, InputError

_REDO, _LOCK = ".redo", ".lock"
_REDO_HEADER = b"rollbook-redo 1\n"
_METADATA = {"format": "pt"}


class Change(NamedTuple):
    name: str
    dtype: str
    places: Array  # rising, in the flat tensor, counted in words
    values: Array  # the new bit patterns


Observer = Callable[[Change], None]


class _Record(Struct, array_like=True):
    """The changes in one piece."""

    tensor: str
    start: int
    where: bytes  # 32-bit positions in the piece, counted in words
    words: bytes


class Mirror:
    """One process at a time holds a mirror. A server should read it only between calls."""

    def __init__(self, folder: Path, *, threads: int | None = None) -> None:
        """Open or create the mirror, and finish what a killed holder left."""
        if any(path.name != folders.SINGLE for path in folder.glob("*.safetensors*")):
            raise InputError(f"{folder} holds another model's files; give the mirror a folder of its own")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._store, self._threads = folder, FileStore(folder), threads
        self._lock = lock(folder / _LOCK, f"another process holds the mirror {folder}")
        self.hash: str | None = None  # of the weights that it holds; None if it is empty or unreadable
        self._store.sweep(".")
        try:
            self._replay()
            self.hash = digest(self.weights(), threads=threads)
        except DamagedError:
            self._store.delete(_REDO)

    def weights(self) -> dict[str, Tensor]:
        """Mapped from the file, so a later `apply` may show through."""
        return tensors.parse(self._store.get(folders.SINGLE), str(self.folder / folders.SINGLE))[0]

    def furnish(self, like: Path) -> None:
        """Take the config and the tokenizer of a model folder."""
        for name, path in folders.side_files(like).items():
            if name != folders.INDEX:
                self._store.put(name, [path.read_bytes()])

    def reset(self, weights: Weights) -> str:
        """Replace the weights, and return their hash."""
        self.hash = None
        self._store.delete(_REDO)
        self._store.put(folders.SINGLE, tensors.serialise(weights, _METADATA))
        self.hash = digest(self.weights(), threads=self._threads)
        return self.hash

    def apply(self, data: memoryview, name: str, observe: Observer | None = None) -> bool:
        """Move on by the delta file `name`. A bad delta changes nothing.

        Returns whether it was sparse enough to be written in place. If so, `observe` has seen each verified change.
        """
        if self.hash is None:
            raise InputError(f"the mirror {self.folder} holds no weights for {name} to change; reset it first")
        weights = self.weights()
        patch = Patch(weights, data, name, base=self.hash, threads=self._threads)
        in_place = patch.keeps_layout and 2 * patch.log_bytes <= tensors.size(weights) and self._owns_file()
        with self._store.staging(_REDO if in_place else folders.SINGLE) as staged:
            if in_place:
                _write_redo(patch, staged)
            else:
                patch.write({staged: (list(patch.specs), _METADATA)})
            self.hash = None  # until the change is whole
        self._replay(observe)
        self.hash = patch.result
        return in_place

    def close(self) -> None:
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _owns_file(self) -> bool:
        """A link would carry a patch into someone else's copy."""
        path = self.folder / folders.SINGLE
        return not path.is_symlink() and path.stat().st_nlink == 1

    def _replay(self, observe: Observer | None = None) -> None:
        if not (self.folder / _REDO).exists():
            return
        try:
            with (self.folder / folders.SINGLE).open("r+b") as file, (self.folder / _REDO).open("rb") as redo:
                weights, _ = tensors.parse(memoryview(mmap.mmap(file.fileno(), 0)), file.name)
                for record in _read_redo(redo):
                    change = _write(record, weights)
                    if observe:
                        observe(change)
        except (FileNotFoundError, LookupError, ValueError, msgspec.DecodeError) as error:
            raise DamagedError(f"the mirror {self.folder} does not fit its redo log: {error}") from None
        self._store.delete(_REDO)


def _write_redo(patch: Patch, path: Path) -> None:
    turn = threading.Lock()

    def sink(chunk: Chunk, pieces: list[Array], log: Log) -> None:
        for piece, data, (where, was) in zip(chunk.pieces, pieces, log, strict=False):
            words = data.view(was.dtype)
            if isinstance(where, slice):
                where = np.flatnonzero(words != piece.of(patch.old).view(was.dtype)).astype(np.uint32)
            if len(where):
                where = np.sort(where)
                code = msgpack.encode(_Record(piece.name, piece.start, where.tobytes(), words[where].tobytes()))
                with turn:
                    file.writelines([len(code).to_bytes(4, "little"), code])

    with path.open("wb") as file:
        file.write(_REDO_HEADER)
        patch.run(sink)


def _read_redo(file: IO[bytes]) -> Iterator[_Record]:
    if file.read(len(_REDO_HEADER)) != _REDO_HEADER:
        raise ValueError("it is in an unknown format")
    while size := file.read(4):
        yield msgpack.decode(file.read(int.from_bytes(size, "little")), type=_Record)


def _write(record: _Record, weights: Weights) -> Change:
    tensor = weights[record.tensor]
    word = chunks.word(tensor.dtype)
    places = np.frombuffer(record.where, np.uint32) + np.int64(record.start // word.itemsize)
    values = np.frombuffer(record.words, word)
    tensor.data.view(word)[places] = values
    return Change(record.tensor, tensor.dtype, places, values)

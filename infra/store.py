"""Named files under one folder. A file appears whole and synced, or not at all."""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from rollbook.schemas.errors import DamagedError, InputError

_STAGED = ".staged"
_MAP_BYTES = 1 << 18  # reading a smaller file is quicker than mapping it, and holds no descriptor


class FileStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, name: str, parts: Iterable[bytes | memoryview], *, private: bool = False) -> int:
        """Write a file from its parts and return its size."""
        with self.staging(name, private=private) as staged, staged.open("wb") as file:
            file.writelines(parts)
            return file.tell()

    def get(self, name: str) -> memoryview:
        """A file's bytes. They stay readable if it is deleted."""
        try:
            return map_file(self._path(name))
        except FileNotFoundError:
            raise DamagedError(f"{name} is missing from {self.root}") from None

    def names(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{path.name}" for path in self._path(folder).glob("[!.]*"))

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def sweep(self, folder: str) -> None:
        """Delete what killed writers left half written. Only the folder's one writer may call this."""
        for path in self._path(folder).glob(f".*{_STAGED}"):
            path.unlink(missing_ok=True)

    @contextmanager
    def staging(self, name: str, *, private: bool = False) -> Iterator[Path]:
        """An empty hidden file, which becomes `name` if the block ends without an error."""
        path = self._path(name)
        _make_folder(path.parent)
        staged = path.with_name(f".{secrets.token_hex(8)}{_STAGED}")
        descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        try:
            yield staged
            os.fsync(descriptor)
            staged.replace(path)
        except BaseException:
            staged.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)
        sync_folder(path.parent)

    def _path(self, name: str) -> Path:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(f"{name} lies outside {self.root}")
        return self.root / name


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < _MAP_BYTES:
            return memoryview(file.read())
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

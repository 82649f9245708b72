"""The interface to a run's files, and its implementation on a local or shared file system."""

import io
import mmap
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from rollbook.schemas.errors import DamagedError, InputError

_STAGED = ".staged"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MAP_BYTES = 1 << 18  # reading a smaller file is quicker than mapping it, and holds no descriptor
_BUFFER_BYTES = 1 << 16  # a small file is written with one call
Parts = Iterable[bytes | memoryview]


class File(NamedTuple):
    name: str
    size: int
    modified: float


class Store(Protocol):
    """Named files. A file appears whole and durable, or not at all. Any thread may call."""

    location: str

    def put(self, name: str, parts: Parts, *, private: bool = False, exclusive: bool = False) -> int:
        """Write a file from its parts and return its size. If `exclusive`, a name in use raises `FileExistsError`."""

    def get(self, name: str) -> memoryview:
        """A file's bytes, which stay readable if it is deleted. A missing file raises `MissingError`."""

    def files(self, folder: str) -> list[File]:
        """All below a folder, by name."""

    def delete(self, name: str) -> None:
        """It need not exist."""

    def adopt(self, source: "Store", name: str) -> None:
        """Take another store's file, without copying its bytes where that can be done. Either may delete it later."""

    def sweep(self, folder: str, older_than: float = 0) -> None:
        """Delete what killed writers left half written. With no age, only the folder's one writer may call this."""


class MissingError(DamagedError):
    """There is no such file."""


def names(store: Store, folder: str) -> list[str]:
    return [file.name for file in store.files(folder)]


def checked_name(name: str, location: str) -> str:
    if name.startswith("/") or ".." in name.split("/"):
        raise InputError(f"{name} lies outside {location}")
    return name


class FileStore:
    """Implements `Store`."""

    def __init__(self, root: Path) -> None:
        self.root, self.location = root, str(root)
        self._kept_folders: set[str] = set()

    def put(self, name: str, parts: Parts, *, private: bool = False, exclusive: bool = False) -> int:
        with (
            self._stage(name, private, exclusive) as (descriptor, _),
            open(descriptor, "wb", _BUFFER_BYTES, closefd=False) as file,
        ):
            file.writelines(parts)
            return file.tell()

    def get(self, name: str) -> memoryview:
        try:
            return map_file(f"{self.location}/{checked_name(name, self.location)}")
        except (FileNotFoundError, NotADirectoryError):
            raise MissingError(f"{name} is missing from {self.root}") from None

    def files(self, folder: str) -> list[File]:
        found: list[File] = []
        with suppress(FileNotFoundError), os.scandir(self._path(folder)) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}".removeprefix("/")
                with suppress(FileNotFoundError):
                    if entry.is_dir():
                        found += self.files(name)
                    elif not entry.name.startswith("."):
                        found.append(File(name, entry.stat().st_size, entry.stat().st_mtime))
        return sorted(found)

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def adopt(self, source: Store, name: str) -> None:
        """A hard link is safe to share, since a file is never written again under its name."""
        if isinstance(source, FileStore):
            os.close(self._open_folder(name.rpartition("/")[0]))
            with suppress(OSError):  # it is on another file system, or belongs to someone else
                self._path(name).hardlink_to(source._path(name))
                sync_folder(self._path(name).parent)
                return
        self.put(name, [source.get(name)])

    def sweep(self, folder: str, older_than: float = 0) -> None:
        for path in self._path(folder).glob(f".*{_STAGED}"):
            with suppress(FileNotFoundError):
                if not older_than or time.time() - path.stat().st_mtime > older_than:
                    path.unlink()

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """An empty hidden file, which becomes `name` if the block ends without an error."""
        with self._stage(name, False, False) as (_, hidden):
            yield self._path(name).with_name(hidden)

    @contextmanager
    def _stage(self, name: str, private: bool, exclusive: bool) -> Iterator[tuple[int, str]]:
        """Gives the hidden file's descriptor and name. It makes no `Path`, which costs about as much as a sync."""
        parent, _, own = checked_name(name, self.location).rpartition("/")
        folder, hidden = self._open_folder(parent), f".{secrets.token_hex(8)}{_STAGED}"
        try:
            descriptor = os.open(hidden, _NEW_FILE, 0o600 if private else 0o666, dir_fd=folder)
            try:
                yield descriptor, hidden
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            if exclusive:
                os.link(hidden, own, src_dir_fd=folder, dst_dir_fd=folder)
                os.unlink(hidden, dir_fd=folder)
            else:
                os.replace(hidden, own, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(hidden, dir_fd=folder)
            if isinstance(error, OSError) and error.filename == hidden:
                raise OSError(error.errno, error.strerror, str(self._path(name))) from None
            raise
        finally:
            os.close(folder)

    def _open_folder(self, name: str) -> int:
        """It is made if it is missing."""
        if name in self._kept_folders:
            with suppress(FileNotFoundError):
                return os.open(f"{self.location}/{name}", os.O_RDONLY)
        _make_folder(self._path(name))
        self._keep_folder(name)
        return os.open(self._path(name), os.O_RDONLY)

    def _keep_folder(self, name: str) -> None:
        """Sync the names that lead to a folder, once. Whoever made it may have died first, or be about to."""
        if name not in self._kept_folders:
            if name:
                self._keep_folder(name.rpartition("/")[0])
            with suppress(PermissionError):  # the folder above the run need not be readable
                sync_folder(self._path(name).parent)
            self._kept_folders.add(name)

    def _path(self, name: str) -> Path:
        return self.root / checked_name(name, self.location)


def map_file(path: str | Path) -> memoryview:
    with io.FileIO(path) as file:
        if os.fstat(file.fileno()).st_size < _MAP_BYTES:
            return memoryview(file.readall())
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_empty(folder: Path) -> bool:
    """Whether it is missing or holds nothing."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """An empty hidden folder, which becomes `out` if the block ends without an error."""
    if not is_empty(out):
        raise InputError(f"{out} exists and is not an empty folder")
    out = out.resolve()
    _make_folder(out.parent)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        (staged := Path(scratch, out.name)).mkdir()
        yield staged
        staged.replace(out)
        sync_folder(out.parent)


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

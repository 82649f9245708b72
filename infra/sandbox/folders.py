"""A sandbox's folder, handled from the host. Nothing that was left in it is trusted."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

_PREFIX = "rollbook-sandbox-"
_INNER = "work"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder:
    """It lies in an outer one, which keeps other users out whatever modes the code sets, and is locked while in use."""

    def __init__(self) -> None:
        self._outer = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self._lock = os.open(self._outer, _DIRECTORY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = self._outer / _INNER
        self.path.mkdir()

    def remove(self) -> None:
        try:
            _remove(self._outer)
        finally:
            os.close(self._lock)

    def read(self, name: str, most: int) -> bytes:
        with self._parent(name, create=False) as (parent, last):
            descriptor = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Not a plain file", name)
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                data = file.read(most + 1)
        finally:
            os.close(descriptor)
        if len(data) > most:
            raise OSError(errno.EFBIG, f"Larger than the output limit of {most} bytes", name)
        return data

    def write(self, name: str, data: bytes) -> None:
        with self._parent(name, create=True) as (parent, last):
            with suppress(FileNotFoundError):
                os.unlink(last, dir_fd=parent)
            with os.fdopen(os.open(last, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent), "wb") as file:
                file.write(data)

    @contextmanager
    def _parent(self, name: str, *, create: bool) -> Iterator[tuple[int, str]]:
        """Each step is opened from the one before, so running code cannot swap a symlink in."""
        path = PurePosixPath(name)
        if path.is_absolute() or not path.parts or ".." in path.parts or "\0" in name:
            raise OSError(errno.EINVAL, "Not a name within the sandbox's folder", name)
        parent = os.open(self.path, _DIRECTORY)
        try:
            for part in path.parts[:-1]:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=parent)
                before, parent = parent, os.open(part, _DIRECTORY, dir_fd=parent)
                os.close(before)
            yield parent, path.name
        finally:
            os.close(parent)


def sweep() -> None:
    """Remove this user's folders whose process was killed."""
    for outer in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, another user's, or gone
            lock = os.open(outer, _DIRECTORY)
            try:
                if os.fstat(lock).st_uid == os.geteuid() and (outer / _INNER).exists():  # made only once locked
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(outer)
            finally:
                os.close(lock)


def _remove(path: Path) -> None:
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # these two cope with any modes and any depth, and follow no symlink
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, path], stderr=subprocess.DEVNULL, check=False)

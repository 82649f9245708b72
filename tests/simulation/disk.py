"""A disk in memory that forgets what was not synced. It stands in for system calls, so the real `FileStore` runs on it.

As in POSIX, syncing a file keeps its bytes, and only syncing its folder keeps its name.
"""

import errno
import io
import itertools
import os
import stat
from contextlib import nullcontext
from types import SimpleNamespace

MOUNT = "/simulated"
ROOT = f"{MOUNT}/run"
FIRST_DESCRIPTOR = 1 << 30
BY_PATH = ("open", "stat", "mkdir", "replace", "rename", "link", "unlink", "scandir")
BY_DESCRIPTOR = ("close", "fsync", "fdatasync", "fstat", "write", "writev", "read")


class _File:
    data = synced = b""


class _Folder:
    def __init__(self):
        self.data, self.synced = {}, {}


class _Stream(io.BytesIO):
    def __init__(self, disk, descriptor, data):
        super().__init__(data)
        self._disk, self._descriptor = disk, descriptor

    def fileno(self):
        return self._descriptor

    def readall(self):
        return self.read()

    def write(self, data):
        self._disk.write(self._descriptor, data)
        return super().write(data)

    def writelines(self, parts):
        self.write(b"".join(parts))


def _error(number, path=None):
    return OSError(number, os.strerror(number), path)


class Disk:
    def __init__(self, world, faults):
        self._world, self._faults, self._root = world, faults, _Folder()
        self._open, self._descriptors = {}, itertools.count(FIRST_DESCRIPTOR)

    def lose_power(self, kept=0.0):
        """Each change that was not synced survives with the chance `kept`."""
        self._forget(self._root, kept)

    def is_unsynced(self, name):
        """Whether there is such a file, and a loss of power could change that or its bytes."""
        now = kept = self._root
        for part in f"{ROOT}/{name}".split("/")[2:]:
            now, kept = now and now.data.get(part), kept and kept.synced.get(part)
        return bool(now) and not (kept and kept.synced == now.data)

    def path_of(self, name, folder):
        """`folder` is a descriptor, or None."""
        return os.fspath(name) if folder is None else f"{self._open[folder][1]}/{name}"

    def open(self, path, flags, mode=0o777):
        path = path.rstrip("/")
        folder, name = self._parent(path)
        if flags & os.O_CREAT:
            if name in folder.data and flags & os.O_EXCL:
                raise _error(errno.EEXIST, path)
            folder.data.setdefault(name, _File())
        self._open[descriptor := next(self._descriptors)] = [self._node(path), path, 0]
        return descriptor

    def stream(self, path, mode="r", *_, **__):
        if "w" in mode:
            return _Stream(self, path if isinstance(path, int) else self.open(path, os.O_CREAT), b"")
        self._world.sleep(self._faults.latency())
        descriptor = self.open(path, os.O_RDONLY)
        return _Stream(self, descriptor, self._open[descriptor][0].data)

    def close(self, descriptor):
        del self._open[descriptor]

    def read(self, descriptor, size):
        node, _, start = entry = self._open[descriptor]
        entry[2] += size
        return node.data[start : start + size]

    def write(self, descriptor, data):
        self._world.check_alive()
        if self._faults.disk_is_full():
            raise _error(errno.ENOSPC)
        self._open[descriptor][0].data += (data := bytes(data))
        return len(data)

    def writev(self, descriptor, parts):
        return self.write(descriptor, b"".join(parts))

    def fsync(self, descriptor):
        node, path, _ = self._open[descriptor]
        is_folder = isinstance(node, _Folder)
        self._hand_off("syncs the folder" if is_folder else "syncs a file in", path)
        node.synced = dict(node.data) if is_folder else node.data

    fdatasync = fsync

    def stat(self, path, **_):
        return _status(self._node(path))

    def fstat(self, descriptor):
        return _status(self._open[descriptor][0])

    def mkdir(self, path, mode=0o777):
        folder, name = self._parent(path)
        if name in folder.data:
            raise _error(errno.EEXIST, path)
        folder.data[name] = _Folder()

    def link(self, source, path):
        folder, name = self._parent(path)
        if name in folder.data:
            raise _error(errno.EEXIST, path)
        folder.data[name] = self._node(source)

    def replace(self, source, path):
        self._hand_off("names a file in", path)
        (folder, name), (old_folder, old_name) = self._parent(path), self._parent(source)
        folder.data[name] = self._node(source)
        del old_folder.data[old_name]

    rename = replace

    def unlink(self, path):
        self._hand_off("deletes a file in", path)
        folder, name = self._parent(path)
        if not folder.data.pop(name, None):
            raise _error(errno.ENOENT, path)

    def scandir(self, path):
        self._world.sleep(self._faults.latency())
        return nullcontext([_entry(name, node) for name, node in self._node(path).data.items()])

    def _hand_off(self, action, path):
        self._faults.hand_off(f"{action} {path[len(ROOT) + 1 :].partition('/')[0]}/")
        self._world.sleep(self._faults.latency())

    def _node(self, path):
        self._world.check_alive()
        node = self._root
        for part in path.split("/")[2:]:
            if not (node := node.data.get(part)):
                raise _error(errno.ENOENT, path)
        return node

    def _parent(self, path):
        folder, _, name = path.rpartition("/")
        return self._node(folder), name

    def _forget(self, node, kept):
        random = self._world.random
        if isinstance(node, _File):
            if node.data != node.synced:
                node.data = node.synced = node.data[: random.randrange(len(node.data) + 1)] if kept else node.synced
            return
        for name in sorted(node.data.keys() | node.synced.keys()):
            now, before = node.data.pop(name, None), node.synced.get(name)
            if survivor := now if now is before or random.random() < kept else before:
                self._forget(survivor, kept)
                node.data[name] = survivor
        node.synced = dict(node.data)


def _status(node):
    kind = stat.S_IFDIR if isinstance(node, _Folder) else stat.S_IFREG
    return SimpleNamespace(st_mode=kind, st_size=len(node.data), st_mtime=0.0)


def _entry(name, node):
    return SimpleNamespace(name=name, is_dir=lambda **_: isinstance(node, _Folder), stat=lambda: _status(node))

"""Deltas between model folders. Applying one gives a folder that loads as the new one did, or gives nothing."""

import functools
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import zstandard
from msgspec import Struct

from rollbook.infra.locks import lock
from rollbook.infra.store import FileStore, is_empty, map_file, sync_folder
from rollbook.pipeline.weights import chunks, container, delta, folders, tensors
from rollbook.pipeline.weights.container import FolderChanges
from rollbook.pipeline.weights.folders import Shard
from rollbook.pipeline.weights.patch import Patch
from rollbook.pipeline.weights.tensors import Spec
from rollbook.schemas.errors import InputError

Progress = Callable[[int, int], None]  # the weights' total bytes, and how many more are done


class Summary(Struct, frozen=True):
    elements: int
    changed: int
    weight_bytes: int
    delta_bytes: int
    result: str
    left_out: list[str]  # of the folder that was read, what is neither a shard nor a side file


def make(old: Path, new: Path, path: Path, progress: Progress, threads: int | None = None) -> Summary:
    if path.exists() and not folders.is_delta(path) and (not path.is_file() or path.stat().st_size):
        raise InputError(f"{path} exists and is not a delta; choose another name")
    before, after = folders.shards(old), folders.shards(new)
    if odd := [name for name in after if not _is_shard(name)]:
        raise InputError(f"the shard {odd[0]} must be a .safetensors file directly in {new}; change it and the index")
    weights = folders.merge(after)
    made = delta.encode(
        folders.merge(before),
        weights,
        threads=threads,
        progress=functools.partial(progress, tensors.size(weights)),
        folder=_differences(old, before, new, after),
        scratch=next(parent for parent in path.absolute().parents if parent.is_dir()),
    )
    size = FileStore(path.parent).put(path.name, made.parts)
    return _summary(tensors.specs(weights), made.changed, size, made.result, _left_out(new, after))


def apply(old: Path, path: Path, out: Path, progress: Progress, threads: int | None = None) -> Summary:
    out = out.resolve()
    if out == old.resolve():
        raise InputError(f"{out} is the folder that the delta applies to; give a new folder for the result")
    if not is_empty(out):
        raise InputError(f"{out} already exists; remove it or give a new folder")
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    before, data = folders.shards(old), map_file(path)
    patch = Patch(folders.merge(before), data, str(path), threads=threads)
    changes = patch.manifest.folder or _inferred(before, patch.specs)
    layout = _layout(before, patch.specs, changes, str(path))
    total = sum(spec.size for spec in patch.specs)
    with _staged(out, total) as store, ExitStack() as files:
        paths = {files.enter_context(store.staging(name)): shard for name, shard in layout.items()}
        patch.write(paths, functools.partial(progress, total))
        for name, content in _side_files(old, changes, str(path)):
            store.put(name, [content])
    changed = sum(entry.changed for entry in patch.manifest.chunks)
    return _summary(patch.specs, changed, len(data), patch.result, _left_out(old, before))


def _differences(old: Path, before: dict[str, Shard], new: Path, after: dict[str, Shard]) -> FolderChanges:
    resharded = _names(before) != _names(after)
    was, now = folders.side_files(old), folders.side_files(new)
    files: dict[str, bytes | None] = dict.fromkeys(sorted(was.keys() - now.keys()))
    if resharded:  # the index must go with the shards, whatever the receiver's folder has
        files[folders.INDEX] = None
    for name, path in now.items():
        if name in files or name not in was or was[name].read_bytes() != path.read_bytes():
            files[name] = zstandard.compress(path.read_bytes(), 9)
    metadata = {
        name: shard.metadata for name, shard in after.items() if resharded or before[name].metadata != shard.metadata
    }
    return FolderChanges(files, _names(after) if resharded else None, metadata)


def _inferred(before: dict[str, Shard], specs: tuple[Spec, ...]) -> FolderChanges:
    """For a delta that was not made from folders: the old shards, or one file if the tensors differ."""
    names = [spec.name for spec in specs]
    if set(names) == folders.merge(before).keys():
        return FolderChanges()
    metadata = next(iter(before.values())).metadata
    return FolderChanges({folders.INDEX: None}, {folders.SINGLE: names}, {folders.SINGLE: metadata})


def _layout(
    before: dict[str, Shard], specs: tuple[Spec, ...], changes: FolderChanges, name: str
) -> dict[str, tuple[list[Spec], dict[str, str]]]:
    """The tensors and metadata of each shard to write."""
    shards = _names(before) if changes.shards is None else changes.shards
    by_name = {spec.name: spec for spec in specs}
    if sorted(tensor for names in shards.values() for tensor in names) != sorted(by_name):
        raise container.malformed(name, "its shards do not hold each tensor once")
    if not all(map(_is_shard, shards)) or not all(_is_plain(file) and not _is_shard(file) for file in changes.files):
        raise InputError(f"{name} would write outside its folder, or write one file twice")
    metadata = {file: shard.metadata for file, shard in before.items()} | changes.metadata
    return {file: ([by_name[tensor] for tensor in names], metadata.get(file, {})) for file, names in shards.items()}


def _side_files(old: Path, changes: FolderChanges, delta_name: str) -> Iterator[tuple[str, bytes]]:
    for name, path in folders.side_files(old).items():
        if name not in changes.files:
            yield name, path.read_bytes()
    for name, code in changes.files.items():
        if code is not None:
            yield name, container.decompress(code, folders.SIDE_FILE_BYTES, delta_name)


@contextmanager
def _staged(out: Path, size: int) -> Iterator[FileStore]:
    """A hidden folder, which becomes `out` if the block ends without an error. It replaces one that a kill left."""
    work = out.with_name(f".{out.name}.rollbook-staged")
    work.mkdir(parents=True, exist_ok=True)
    with lock(work / "lock", f"another process is writing {out}"):
        try:
            shutil.rmtree(work / "folder", ignore_errors=True)
            if (free := shutil.disk_usage(work).free) < size:
                raise InputError(f"{out} needs {size:,} bytes, and its disk has {free:,} free")
            yield FileStore(work / "folder")
            (work / "folder").rename(out)
            sync_folder(out.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _names(shards: dict[str, Shard]) -> dict[str, list[str]]:
    return {file: sorted(shard.tensors) for file, shard in shards.items()}


def _is_plain(name: str) -> bool:
    return name[:1] not in ("", ".") and "/" not in name and "\0" not in name


def _is_shard(name: str) -> bool:
    return _is_plain(name) and name.endswith(".safetensors")


def _left_out(folder: Path, shards: dict[str, Shard]) -> list[str]:
    others = {path.name for path in folder.glob("[!.]*") if not folders.is_delta(path)}
    return sorted(others - shards.keys() - folders.side_files(folder).keys())


def _summary(specs: tuple[Spec, ...], changed: int, size: int, result: str, left_out: list[str]) -> Summary:
    words = sum(spec.size // chunks.word(spec.dtype).itemsize for spec in specs)
    return Summary(words, changed, sum(spec.size for spec in specs), size, result, left_out)

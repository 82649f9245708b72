"""Model folders: safetensors in one file or in shards, and the small files beside them."""

from pathlib import Path

import msgspec
from msgspec import Struct

from rollbook.infra.store import map_file
from rollbook.pipeline.weights.container import FORMAT
from rollbook.pipeline.weights.tensors import Tensor, parse
from rollbook.schemas.errors import DamagedError, InputError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SIDE_FILE_BYTES = 64 << 20
_OTHER_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack", ".ot"}


class Shard(Struct, frozen=True):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class _Index(Struct):
    weight_map: dict[str, str]


def read(folder: Path) -> dict[str, Tensor]:
    """A model folder's tensors, memory-mapped."""
    return merge(shards(folder))


def merge(files: dict[str, Shard]) -> dict[str, Tensor]:
    return {name: tensor for shard in files.values() for name, tensor in shard.tensors.items()}


def shards(folder: Path) -> dict[str, Shard]:
    """The files that the folder's index names or, if it has none, all its safetensors files but deltas."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; give one that holds safetensors files")
    index = _index(folder)
    names = set(index.values()) or {path.name for path in folder.glob("[!.]*.safetensors") if not is_delta(path)}
    files = {name: _shard(folder / name) for name in sorted(names)}
    if not files:
        raise InputError(f"{folder} has no safetensors files")
    homes: dict[str, str] = {}
    for file, shard in files.items():
        for name in shard.tensors:
            if homes.setdefault(name, file) != file:
                raise InputError(f"tensor {name} is in both {homes[name]} and {file} in {folder}; remove one")
    if missing := index.keys() - homes.keys():
        raise DamagedError(f"{folder / INDEX} names tensor {min(missing)}, which is in none of its shards")
    return files


def side_files(folder: Path) -> dict[str, Path]:
    """The config, the tokenizer, the index and the like: top-level files that are small and are not weights."""
    return {
        path.name: path
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file() and path.suffix not in _OTHER_WEIGHTS and path.stat().st_size <= SIDE_FILE_BYTES
        if not is_delta(path)
    }


def is_delta(path: Path) -> bool:
    """By its first bytes alone, so a delta that was cut short is still one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(256)[8:].startswith(b'{"__metadata__":{"format":"%s"' % FORMAT.encode())


def _index(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / INDEX).read_bytes(), type=_Index).weight_map
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{folder / INDEX} is not an index of shards: {error}") from None


def _shard(path: Path) -> Shard:
    try:
        return Shard(*parse(map_file(path), str(path)))
    except FileNotFoundError:
        raise DamagedError(f"the shard {path} is missing") from None

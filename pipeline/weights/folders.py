"""Model folders: one safetensors file, or shards."""

from pathlib import Path

import msgspec

from rollbook.infra.store import map_file
from rollbook.pipeline.weights.tensors import Tensor, parse


def read(folder: Path) -> dict[str, Tensor]:
    """A model folder's tensors, memory-mapped."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        paths = [folder / name for name in set(msgspec.json.decode(index.read_bytes())["weight_map"].values())]
    else:
        paths = list(folder.glob("*.safetensors"))
    return {name: tensor for path in sorted(paths) for name, tensor in parse(map_file(path), str(path))[0].items()}

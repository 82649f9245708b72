"""A version of a run's weights as a Hugging Face model folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollbook.infra.store import FileStore, staged_folder
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.weights import chain, tensors
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Version

_TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def export(folder: RunFolder, versions: Sequence[Version], out: Path, step: int | None) -> Version:
    """Write the last version of `step`, or the newest of all. `out` appears whole or not at all."""
    with staged_folder(out) as staged:
        oldest = chain.oldest(folder.store, versions)
        version = _choose(versions, step, oldest)
        follower = chain.Follower(folder.store)
        follower.advance(versions[oldest if version.id else 0 : version.id + 1])
        shutil.copytree(folder.model, staged, copy_function=shutil.copyfile, dirs_exist_ok=True)
        store = FileStore(staged)
        config = msgspec.json.decode(store.get("config.json"))
        config["dtype"] = _TORCH_NAMES.get(chain.main_dtype(follower.weights))
        store.put("config.json", [msgspec.json.format(msgspec.json.encode(config))])
        store.put("model.safetensors", tensors.serialise(follower.weights, {"format": "pt"}))
    return version


def _choose(versions: Sequence[Version], step: int | None, oldest: int) -> Version:
    if not versions:
        raise InputError("the run has published no weights yet")
    matching = [version for version in versions if step in (None, version.step)]
    if not matching:
        raise InputError(f"the run has no weights of step {step}: its steps go from 0 to {versions[-1].step}")
    if 0 < matching[-1].id < oldest:
        raise InputError(
            f"the weights of step {step} were deleted under weights.keep; "
            f"steps 0 and {versions[oldest].step} on remain, and `rollbook replay` makes the others again"
        )
    return matching[-1]

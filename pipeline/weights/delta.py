"""The change from one set of weights to the next, bit for bit, naming both by hash."""

from pathlib import Path

import numpy as np
from msgspec import Struct

from rollbook.pipeline.weights import chunks, container, tensors
from rollbook.pipeline.weights.container import FolderChanges, Manifest
from rollbook.pipeline.weights.encoding import ChunkProgress, encode_chunks
from rollbook.pipeline.weights.hashing import Hash, digest
from rollbook.pipeline.weights.patch import Patch
from rollbook.pipeline.weights.simd import Array
from rollbook.pipeline.weights.sparse import Log
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.pipeline.weights.tiles import address

UNDO_BYTES = 256 << 20  # a delta that needs more is verified in one pass and applied in a second


class Delta(Struct):
    parts: list[bytes | memoryview]  # the file
    base: str
    result: str
    changed: int  # elements; bytes of a dtype narrower than a byte, and halves of a 64-bit one

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


def encode(
    old: Weights,
    new: Weights,
    *,
    base: str | None = None,
    threads: int | None = None,
    progress: ChunkProgress | None = None,
    folder: FolderChanges | None = None,
    scratch: Path | None = None,
) -> Delta:
    """`base` is the digest of `old`, if the caller knows it. A large delta waits in a nameless file in `scratch`."""
    base = base or digest(old, threads=threads)
    before, after = tensors.specs(old), tensors.specs(new)
    hashed = Hash(after)
    plan = chunks.plan(after, chunks.fresh(before, after))
    entries, codes = encode_chunks(old, new, plan, hashed, threads, progress, scratch)
    manifest = Manifest(entries, sorted(old.keys() - new.keys()), sorted(set(after) - set(before)), folder)
    result = hashed.finish()
    return Delta(container.write(base, result, manifest, codes), base, result, sum(entry.changed for entry in entries))


def apply(
    weights: dict[str, Tensor], data: memoryview, name: str, *, base: str | None = None, threads: int | None = None
) -> str:
    """Turn `weights` into the result of the delta file `name`, and return their verified digest.

    Arrays are patched in place. One that is read-only, or that shares memory with another, is replaced by a copy.
    If the file is damaged or was made from another base, `weights` is left as it was.
    """
    patch = Patch(weights, data, name, base=base, threads=threads)
    if patch.log_bytes <= UNDO_BYTES:
        target = _target(weights, patch)
        _run_or_undo(patch, target)
    else:
        patch.run()
        target = _target(weights, patch)
        patch.run(target=target)
    for key in weights.keys() - target.keys():
        del weights[key]
    weights.update(target)
    return patch.result


def ends(data: memoryview, name: str) -> tuple[str, str]:
    """The digests of a delta's base and result, once the file has passed its own checksum."""
    contents = container.read(data, name)
    return contents.base, contents.result


def _run_or_undo(patch: Patch, target: Weights) -> None:
    undo: list[tuple[list[Array], Log]] = []
    try:
        patch.run(lambda _, pieces, log: undo.append((pieces, log)), target)
    except BaseException:
        for pieces, log in undo:
            for piece, (where, was) in zip(pieces, log, strict=False):
                piece.view(was.dtype)[where] = was
        raise


def _target(weights: Weights, patch: Patch) -> dict[str, Tensor]:
    """The result's tensors, holding the base's bytes, each safe to write."""
    target, borrowed = {}, _borrowed(weights)
    for spec in patch.specs:
        if spec.name in patch.fresh:
            tensor = Tensor(spec.dtype, spec.shape, np.empty(spec.size, np.uint8))
        elif spec.name in borrowed:
            tensor = Tensor(spec.dtype, spec.shape, weights[spec.name].data.copy())
        elif (tensor := weights[spec.name]).shape != spec.shape:
            tensor = Tensor(spec.dtype, spec.shape, tensor.data)
        target[spec.name] = tensor
    return target


def _borrowed(weights: Weights) -> set[str]:
    """The tensors that are read-only, and of those that overlap, all but the first."""
    names = {name for name, tensor in weights.items() if not tensor.data.flags.writeable}
    end = 0
    for start, name in sorted((address(tensor.data), name) for name, tensor in weights.items() if name not in names):
        if start < end:
            names.add(name)
        else:
            end = start + len(weights[name].data)
    return names

"""The delta file: a safetensors file of three byte tensors. docs/deltas.md describes it."""

import enum
from collections.abc import Sequence
from typing import Annotated

import msgspec
import xxhash
import zstandard
from msgspec import Meta, Struct, msgpack

from rollbook.pipeline.weights.tensors import BITS, Spec, lay_out, parse
from rollbook.schemas.errors import DamagedError, InputError

FORMAT, VERSION = "rollbook-delta", "1"
_CHECKSUM_BYTES = 16
_Count = Annotated[int, Meta(ge=0)]


class Coding(enum.IntEnum):
    UNCHANGED = 0
    SPARSE = 1
    WHOLE = 2  # zstd of the new bytes
    REPEAT = 3  # the same sparse code as an earlier chunk, as tied tensors have


class Entry(Struct, frozen=True, array_like=True):
    coding: Coding
    changed: _Count = 0
    size: _Count = 0  # of its code. For a repeat, the number of the earlier chunk


class FolderChanges(Struct, omit_defaults=True):
    """How the new model folder differs from the old one, apart from its tensors."""

    files: dict[str, bytes | None] = {}  # zstd of a new or changed file; None for one that is gone
    shards: dict[str, list[str]] | None = None  # the tensors in each file, unless that is as it was
    metadata: dict[str, dict[str, str]] = {}  # by shard, where it differs


class Manifest(Struct, omit_defaults=True):
    chunks: list[Entry]
    removed: list[str] = []
    declared: list[Spec] = []  # tensors that are new, or have another dtype or shape
    folder: FolderChanges | None = None


class Contents(Struct, frozen=True):
    base: str
    result: str
    manifest: Manifest
    codes: list[memoryview]  # by chunk


def write(base: str, result: str, manifest: Manifest, codes: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    index = msgpack.encode(manifest)
    sizes = {"codes": sum(map(len, codes)), "manifest": len(index), "xxh3": _CHECKSUM_BYTES}
    metadata = {"format": FORMAT, "version": VERSION, "base": base, "result": result}
    header, _ = lay_out([Spec("U8", name, (size,)) for name, size in sizes.items()], metadata)
    parts = [header, *codes, index]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    return [*parts, checksum.digest()]


def read(data: memoryview, name: str) -> Contents:
    tensors, metadata = parse(data, name)
    if metadata.get("format") != FORMAT:
        raise InputError(f"{name} is not a weight delta, or its header is damaged")
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise DamagedError(f"{name} does not match its checksum; copy it again")
    if metadata.get("version") != VERSION:
        raise InputError(f"{name} is in version {metadata.get('version')!r} of the delta format; upgrade Rollbook")
    try:
        manifest = msgpack.decode(tensors["manifest"].data.data, type=Manifest)
        codes = _split(tensors["codes"].data.data, manifest.chunks)
        if any(spec.dtype not in BITS for spec in manifest.declared):
            raise ValueError("unknown dtype")
        return Contents(metadata["base"], metadata["result"], manifest, codes)
    except (KeyError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise malformed(name, str(error)) from None


def decompress(code: bytes | memoryview, most: int, name: str) -> bytes:
    """A zstd frame from the delta `name`, which must state a size of `most` bytes or fewer."""
    try:
        if 0 <= zstandard.frame_content_size(code) <= most:
            return zstandard.decompress(code)
    except zstandard.ZstdError as error:
        raise malformed(name, str(error)) from None
    raise malformed(name, "a compressed part is too large")


def malformed(name: str, cause: str) -> DamagedError:
    return DamagedError(f"{name} is not a well-formed delta: {cause}")


def _split(body: memoryview, entries: list[Entry]) -> list[memoryview]:
    codes: list[memoryview] = []
    start = 0
    for entry in entries:
        if entry.coding == Coding.REPEAT:
            if entry.size >= len(codes):
                raise ValueError("a chunk repeats one that does not come before it")
            codes.append(codes[entry.size])
        else:
            codes.append(body[start : start + entry.size])
            start += entry.size
    if start != len(body):
        raise ValueError("its chunks do not add up to its size")
    return codes

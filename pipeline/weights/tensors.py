"""Named tensors as plain bytes, in and out of the safetensors layout without a copy."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rollbook.schemas.errors import DamagedError

BITS = {
    **dict.fromkeys(["F4"], 4),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}
_METADATA = "__metadata__"
_Size = Annotated[int, Meta(ge=0)]


class Tensor(Struct, frozen=True, eq=False):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    data: NDArray[np.uint8]  # flat


Weights = Mapping[str, Tensor]


class Spec(Struct, frozen=True, order=True, array_like=True):
    """A tensor without its bytes."""

    dtype: str
    name: str
    shape: Annotated[tuple[_Size, ...], Meta(max_length=64)]

    @property
    def size(self) -> int:
        return BITS[self.dtype] * math.prod(self.shape) // 8


class _Entry(Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def size(weights: Weights) -> int:
    return sum(len(tensor.data) for tensor in weights.values())


def specs(weights: Weights) -> tuple[Spec, ...]:
    """Sorted by dtype, then by name."""
    return tuple(sorted(Spec(tensor.dtype, name, tuple(tensor.shape)) for name, tensor in weights.items()))


def copy(weights: Weights) -> dict[str, Tensor]:
    return {name: Tensor(tensor.dtype, tensor.shape, tensor.data.copy()) for name, tensor in weights.items()}


def parse(data: memoryview, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of the safetensors file `name`, as views of its bytes, and its metadata."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise DamagedError(f"{name} is cut short, or is not a safetensors file")
    try:
        header = msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop(_METADATA, b"null"), type=dict[str, str] | None)
        decode = msgspec.json.Decoder(_Entry).decode
        entries = {key: decode(entry) for key, entry in header.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{name} is not a safetensors file: {error}") from None
    body = np.frombuffer(data, np.uint8)[start:]
    tensors = {}
    for key, entry in entries.items():
        begin, end = entry.data_offsets
        if entry.dtype not in BITS or 8 * (end - begin) != BITS[entry.dtype] * math.prod(entry.shape):
            raise DamagedError(f"tensor {key} in {name} has an unknown dtype, or a size that does not fit its shape")
        if end > len(body):
            raise DamagedError(f"{name} is cut short in tensor {key}")
        tensors[key] = Tensor(entry.dtype, entry.shape, body[begin:end])
    return tensors, metadata or {}


def serialise(weights: Weights, metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """The parts of a safetensors file."""
    header, offsets = lay_out(specs(weights), metadata)
    yield header
    for name in offsets:
        yield weights[name].data.data


def lay_out(tensors: Iterable[Spec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """A safetensors file's header, and where each tensor starts. The widest dtypes come first, which aligns them."""
    entries, offset = {}, 0
    for spec in sorted(tensors, key=lambda spec: (-BITS[spec.dtype], spec.name)):
        entries[spec.name] = _Entry(spec.dtype, spec.shape, (offset, offset + spec.size))
        offset += spec.size
    text = msgspec.json.encode({_METADATA: metadata, **entries} if metadata else entries)
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + entry.data_offsets[0] for name, entry in entries.items()}
    return len(text).to_bytes(8, "little") + text, offsets

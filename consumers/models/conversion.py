"""Between torch tensors and the plain bytes that versions and checkpoints are made of."""

import warnings

import torch

from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.errors import InputError

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def to_torch(tensor: Tensor) -> torch.Tensor:
    """A view of the same bytes, which must not be written through."""
    if not len(tensor.data):
        return torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype])
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        return torch.frombuffer(tensor.data, dtype=DTYPES[tensor.dtype]).view(tensor.shape)


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A view of the same bytes, if they are contiguous and on the CPU."""
    if tensor.dtype not in _NAMES:
        raise InputError(f"a tensor of {tensor.dtype} cannot be stored in safetensors")
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return Tensor(_NAMES[tensor.dtype], tuple(tensor.shape), data)

"""Publishes any trainer's tensors. The caller waits only for a copy; encoding and writing go on behind it."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rollbook.consumers.models.conversion import from_torch
from rollbook.pipeline.weights.chain import Writer
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Metrics, Version

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
Dtypes = torch.dtype | Mapping[str, torch.dtype] | None


class Publisher:
    """Holds two copies of the weights in host memory: the newest version, and the one being made."""

    def __init__(self, writer: Writer, announce: Callable[[Version], None]) -> None:
        self._writer, self._announce = writer, announce
        self._thread = ThreadPoolExecutor(1, "publisher")
        self._job: Future[None] | None = None
        self._base: dict[str, torch.Tensor] = {}
        self._spare: dict[str, torch.Tensor] = {}

    def publish(
        self, tensors: NamedTensors, step: int, *, dtype: Dtypes = None, metrics: Metrics | None = None
    ) -> None:
        """Copy the tensors, rounding floats to `dtype`, and return. They may be changed from then on."""
        self.flush()
        self._spare = _snapshot(tensors, dtype, self._spare)
        self._job = self._thread.submit(self._write, step, metrics)

    def flush(self) -> Version | None:
        """Wait until all is durable and announced, and return the newest version. Raises what went wrong."""
        if self._job:
            self._job.result()
        return self._writer.newest

    def check(self) -> None:
        """Raise what has gone wrong so far, without waiting."""
        if self._job and self._job.done():
            self._job.result()

    def _write(self, step: int, metrics: Metrics | None) -> None:
        version = self._writer.write({name: from_torch(t) for name, t in self._spare.items()}, step, metrics)
        if version:
            self._base, self._spare = self._spare, self._base
            self._announce(version)
            self._writer.retire()


def dtype_of(name: str, dtypes: Dtypes) -> torch.dtype | None:
    return dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes


@torch.no_grad()
def _snapshot(tensors: NamedTensors, dtypes: Dtypes, buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Queue every copy and every check, and then wait once for each device."""
    copies: dict[str, torch.Tensor] = {}
    extremes: dict[torch.device, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        dtype = dtype_of(name, dtypes)
        dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        copy = buffers.get(name)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, dtype):
            copy = torch.empty(tensor.shape, dtype=dtype, pin_memory=tensor.is_cuda)
        rounded = copy.copy_(tensor) if tensor.is_cpu else tensor.to(dtype)
        copies[name] = copy if tensor.is_cpu else copy.copy_(rounded, non_blocking=True)
        checks = extremes.setdefault(tensor.device, {})
        if rounded.is_floating_point() and rounded.numel():
            checks[name] = torch.stack(torch.aminmax(rounded.float() if dtype.itemsize == 1 else rounded)).isfinite()
    if not copies:
        raise InputError("there are no tensors to publish")
    for device, checks in extremes.items():
        finite = torch.stack([torch.ones(2, dtype=torch.bool, device=device), *checks.values()]).all(1).tolist()
        if not all(finite):
            raise InputError(
                f"tensor {list(checks)[finite.index(False) - 1]} holds NaN or infinity, so it is not published"
            )
    return copies

"""Learns where a model's own loader puts each checkpoint tensor.

The loader is given probes: tensors with a shape and no data. Slicing or turning one gives a probe that remembers which
part of the checkpoint tensor it is, and copying one into a parameter writes nothing and records a `Copy`. A loader that
does anything else with one has no exact mapping.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rollbook.consumers.engines.sglang.protocol import Copy, Mapped

aten = torch.ops.aten


class InexactError(Exception):
    """The model's parameters are not plain copies of parts of the checkpoint."""


def targets(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_buffers()) | {name: parameter.data for name, parameter in model.named_parameters()}


def learn(model: Any, checkpoint: Mapping[str, torch.Tensor]) -> Mapped:
    """The mapping, checked against a model that holds `checkpoint`."""
    recorder = _Recorder(targets(model))
    probes = [(name, _Probe(recorder, name, torch.empty_like(t, device="meta"))) for name, t in checkpoint.items()]
    try:
        # SGLang runs `post_load_weights` again after each update, so what that derives needs no mapping.
        with mock.patch.object(model, "post_load_weights", create=True), torch.no_grad(), recorder:
            model.load_weights(iter(probes))
    except Exception as error:
        raise InexactError(recorder.fault or f"its loader failed on a probe: {error!r}") from None
    if recorder.fault or not recorder.copies:
        raise InexactError(recorder.fault or "its loader copied nothing")
    whole = {copy.source for copy in recorder.copies if copy.parameter in recorder.read}
    verify(model, checkpoint, recorder.copies)
    return Mapped([copy for copy in recorder.copies if copy.source not in whole], sorted(whole))


def verify(model: torch.nn.Module, checkpoint: Mapping[str, torch.Tensor], copies: list[Copy]) -> None:
    parameters = targets(model)
    for copy in copies:
        source, parameter = checkpoint[copy.source], parameters[copy.parameter]
        wanted = source.as_strided(copy.shape, copy.source_strides, source.storage_offset() + copy.source_offset)
        held = parameter.as_strided(copy.shape, copy.strides, parameter.storage_offset() + copy.offset)
        if not torch.equal(held, wanted.to(held)):
            raise InexactError(f"{copy.parameter} does not hold {copy.source} as it was loaded: it is repacked")


class _Recorder(TorchDispatchMode):
    """Collects copies from any thread and, on this one, notes which parameters the loader reads back."""

    def __init__(self, parameters: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[Copy] = []
        self.read: set[str] = set()
        self.fault: str | None = None
        self._storages: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in parameters.items():
            self._storages.setdefault(tensor.untyped_storage().data_ptr(), []).append((name, tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            inputs = args[1:] if func in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default) else args
            for tensor in tree_leaves((inputs, kwargs)):
                if isinstance(tensor, torch.Tensor) and not isinstance(tensor, _Probe):
                    self.read.update(name for name, _ in self._owners(tensor))
        return func(*args, **kwargs or {})

    def record(self, block: torch.Tensor, probe: "_Probe") -> None:
        view = probe.view_of
        name, parameter = next(self._owners(block), ("", None))
        if parameter is None or block.numel() != view.numel() or not _keeps_values(probe, block.dtype):
            raise self.refuse(f"its loader copies {probe.source} to a buffer, or spreads or quantises it")
        if not parameter.is_contiguous():
            raise self.refuse(f"{name} is not contiguous")
        view, block, offset = view.squeeze(), block.squeeze(), block.storage_offset() - parameter.storage_offset()
        source = (int(view.storage_offset()), view.stride())
        self.copies.append(Copy(probe.source, name, tuple(view.shape), *source, int(offset), block.stride()))

    def refuse(self, reason: str) -> InexactError:
        self.fault = self.fault or reason  # kept, since a loader may swallow the exception
        return InexactError(reason)

    def _owners(self, block: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._storages.get(block.untyped_storage().data_ptr(), ()):
            if block.dtype == tensor.dtype and 0 <= block.storage_offset() - tensor.storage_offset() < tensor.numel():
                yield name, tensor


class _Probe(torch.Tensor):
    recorder: _Recorder
    source: str
    view_of: torch.Tensor  # a view of a contiguous tensor on the meta device that stands for the source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, recorder: _Recorder, source: str, view: torch.Tensor, dtype: Any = None) -> "_Probe":
        probe: _Probe = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=dtype or view.dtype, device=torch.device("cpu")
        )
        probe.recorder, probe.source, probe.view_of = recorder, source, view
        return probe

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        probe = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Probe))
        if func is aten.copy_.default and probe is args[1]:
            if probe.numel():
                probe.recorder.record(args[0], probe)
            return args[0]
        if func in (aten.clone.default, aten._to_copy.default) and _keeps_values(probe, probe.dtype):
            return _Probe(probe.recorder, probe.source, probe.view_of, (kwargs or {}).get("dtype") or probe.dtype)
        if func.is_view and func is not aten.view.dtype and probe is args[0]:
            return tree_map(probe.sibling(), func(probe.view_of, *args[1:], **kwargs or {}))
        raise probe.recorder.refuse(f"its loader applies {func} to {probe.source}")

    def sibling(self) -> Callable[[torch.Tensor], "_Probe"]:
        return lambda view: _Probe(self.recorder, self.source, view, self.dtype)


def _keeps_values(probe: _Probe, dtype: torch.dtype) -> bool:
    """Whether what arrives is what one cast of the source to `dtype` gives, and that is no quantisation."""
    source = probe.view_of.dtype
    return probe.dtype in (source, dtype, torch.float32) and (
        dtype == source or min(dtype.itemsize, source.itemsize) > 1
    )

"""What makes a model quicker on a CPU. It computes the same float32 sums, in another fixed order."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 1 << 16  # weights in a layer; below this, oneDNN's call costs more than it saves
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Otherwise glibc maps each large tensor afresh, and page faults take a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def use_onednn(model: nn.Module, *, trained: bool) -> None:
    """PyTorch gives float32 products to MKL, which on AMD's processors runs at half of oneDNN's speed."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in model.modules():
            if type(layer) is nn.Linear and _suits(layer.weight):
                layer.__class__ = _TrainedLinear if trained else _ServedLinear


def _suits(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not inputs.numel():  # as for an expert that no token chose
        return nn.functional.linear(inputs, weight.to_dense(), bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()  # a second operand with gaps would get oneDNN's reference code, 1,000 times slower
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        of_bias = gradient.sum(0) if context.needs_input_grad[2] else None
        return _linear(gradient, weight.T), _linear(gradient.T, inputs.T), of_bias


class _TrainedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        outputs: Tensor = _Product.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return outputs.view(*input.shape[:-1], self.out_features)


class _ServedLinear(nn.Linear):
    """Keeps a second copy of its weight in oneDNN's own layout, which a few rows go through much sooner."""

    _packed: tuple[int, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        writes = self.weight._version
        if self._packed is None or self._packed[0] != writes:
            self._packed = writes, torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), 32)
        return _linear(input, self._packed[1], self.bias)

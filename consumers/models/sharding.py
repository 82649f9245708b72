"""Models whose parameters FSDP2 splits, by rows, among all ranks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rollbook.consumers.models import cpu, forward, loading
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.errors import InputError, describe


def place(
    folder: Path, weights: Weights, dtype: torch.dtype, device: torch.device, *, sharded: bool, trained: bool
) -> tuple[PreTrainedModel, bool]:
    """A model that computes in `dtype`, and whether it can be padded. A sharded one moves there a layer at a time."""
    model = loading.view(folder, weights, dtype) if sharded else loading.build(folder, weights, dtype, device)
    padded = forward.can_pad(model)
    model.requires_grad_(trained)
    if device.type == "cpu":
        cpu.use_onednn(model, trained=True)
    if sharded:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for module in [*_layers(model), model]:
            for parameter in module.parameters():
                if trained and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()  # so that gradients add up in float32
            try:
                # A root that stayed whole after a pass with no backward would miss the next update.
                fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
            except (ValueError, NotImplementedError) as error:
                raise InputError(f"{model.config.model_type} cannot be sharded: {describe(error)}") from None
    return model, padded


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, as a view."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def own_rows(count: int, rank: int, ranks: int) -> slice:
    """The rows that FSDP2 gives a rank. The last ranks may have fewer, or none."""
    each = -(-count // ranks)
    return slice(min(count, rank * each), min(count, (rank + 1) * each))


def whole(tensor: torch.Tensor, dtype: torch.dtype | None, *, keep: bool) -> torch.Tensor:
    """A sharded tensor is rounded, and gathered into host memory by the rank that is to `keep` it."""
    if not isinstance(tensor, DTensor):
        return tensor
    rounded = tensor.detach().to(dtype) if dtype and tensor.is_floating_point() else tensor.detach()
    return rounded.full_tensor().to("cpu" if keep else "meta")  # type: ignore[attr-defined, no-any-return]


def export(model: PreTrainedModel, dtypes: Mapping[str, torch.dtype], *, keep: bool) -> dict[str, torch.Tensor]:
    """`loading.export` for a model that may be sharded. Every rank calls it."""
    state = {name: whole(tensor, dtypes.get(name), keep=keep) for name, tensor in loading.own_tensors(model).items()}
    return loading.export(model, state) if keep else {}


def _layers(model: PreTrainedModel) -> Iterator[nn.Module]:
    """Inner ones first."""
    kinds = model._no_split_modules or ()
    for module in reversed(list(model.modules())):
        if isinstance(module, nn.ModuleList):
            yield from (layer for layer in module if type(layer).__name__ in kinds)

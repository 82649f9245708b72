"""Runs inside SGLang's scheduler, once for each tensor-parallel rank, and writes changed weights in place.

It is reached through `/plugin_weight_update`, which needs the admin key. Its files lie in a folder on the same host.
"""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import load_file

from rollbook.consumers.engines.sglang import probe
from rollbook.consumers.engines.sglang.protocol import HANDLER
from rollbook.pipeline.weights import workers

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(target, lambda original, platform: original(platform) | {HANDLER: handle}, HookType.AROUND)


def handle(*, context: Any, payload: dict[str, Any]) -> list[Any]:
    if len(context.runners) != 1:
        raise probe.InexactError("it has a draft model")
    model, staging = context.runners[0][1].model, Path(payload["staging"])
    if payload["action"] == "learn":
        mapped = probe.learn(model, _checkpoint(payload))
        (staging / f"{context.tp_rank}.mapping").write_text(json.dumps(mapped))
        for size in {parameter.itemsize for parameter in model.parameters() if parameter.is_cpu}:  # compile it now
            _scatter_on_cpu(np.empty(0, f"i{size}"), np.empty(0, np.int32), np.empty(0, f"i{size}"))
    else:
        _patch(model, [staging / name for name in payload["patches"][context.tp_rank]])
        if whole := payload["whole"][context.tp_rank]:
            checkpoint = _checkpoint(payload)
            model.load_weights([(name, checkpoint[name]) for name in whole])
    return []


def _checkpoint(payload: dict[str, Any]) -> dict[str, torch.Tensor]:
    paths = sorted(Path(payload["model"]).glob("*.safetensors"))
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def _patch(model: torch.nn.Module, paths: list[Path]) -> None:
    """A file holds `places/PARAMETER/DTYPE` and `values/PARAMETER/DTYPE`. Values are new ones, not differences."""
    parameters = probe.targets(model)
    devices = {parameter.device for parameter in parameters.values() if not parameter.is_cpu}
    for path in paths:
        with safe_open(path, "pt") as patch:
            names = [key.removeprefix("places/") for key in patch.offset_keys() if key.startswith("places/")]
            jobs = sorted(((parameters[name.rpartition("/")[0]], name) for name in names), key=lambda j: -j[0].numel())
            workers.share(jobs, partial(_scatter, patch), 1 if devices else None)
    for device in devices:
        torch.accelerator.synchronize(device)


@torch.inference_mode()
def _scatter(patch: Any, jobs: Iterable[tuple[torch.Tensor, str]]) -> None:
    for parameter, name in jobs:
        places, values = patch.get_tensor(f"places/{name}"), patch.get_tensor(f"values/{name}")
        bits = _INTEGERS[parameter.itemsize]
        flat, values = parameter.view(-1).view(bits), values.to(parameter.device).to(parameter.dtype).view(bits)
        if parameter.is_cpu:
            _scatter_on_cpu(flat.numpy(), places.numpy(), values.numpy())
        else:
            flat.scatter_(0, places.to(flat.device).long(), values)


@numba.njit(nogil=True, boundscheck=True)  # type: ignore[untyped-decorator]
def _scatter_on_cpu(flat: NDArray[Any], places: NDArray[Any], values: NDArray[Any]) -> None:
    """Torch and numpy would first widen the places."""
    for i in range(len(places)):
        flat[np.uint64(places[i])] = values[i]

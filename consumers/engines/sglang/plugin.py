"""Runs inside SGLang's scheduler, once for each tensor-parallel rank, and writes changed weights in place.

It is reached through `/plugin_weight_update`, which needs the admin key. Its files lie in a folder on the same host.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rollbook.consumers.engines.sglang import probe

HANDLER = "rollbook-1"  # the number is that of the payloads and files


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
    else:
        _patch(model, [staging / name for name in payload["patches"][context.tp_rank]])
        if whole := payload["whole"][context.tp_rank]:
            checkpoint = _checkpoint(payload)
            model.load_weights([(name, checkpoint[name]) for name in whole])
    return []


def _checkpoint(payload: dict[str, Any]) -> dict[str, torch.Tensor]:
    paths = sorted(Path(payload["model"]).glob("*.safetensors"))
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


@torch.inference_mode()
def _patch(model: torch.nn.Module, paths: list[Path]) -> None:
    """Each file holds `places/PARAMETER` and `values/PARAMETER`. Values are new ones, not differences."""
    parameters = probe.targets(model)
    for path in paths:
        patch = load_file(path)
        for key, places in patch.items():
            kind, _, name = key.partition("/")
            if kind == "places":
                flat = parameters[name.rpartition("/")[0]].view(-1)
                flat.scatter_(0, places.to(flat.device).long(), patch[f"values/{name}"].to(flat.device).to(flat.dtype))
    for device in {parameter.device for parameter in parameters.values() if not parameter.is_cpu}:
        torch.accelerator.synchronize(device)

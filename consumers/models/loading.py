"""Models in and out of named tensors. The names are those of a Hugging Face checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from rollbook.consumers.models import cpu
from rollbook.consumers.models.conversion import DTYPES, from_torch, to_torch
from rollbook.pipeline.weights import chain
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config.values import Precision
from rollbook.schemas.errors import InputError, describe


def claim_device(name: str, threads: int | None, *, shared: bool) -> torch.device:
    """Set this process up to compute. `shared` says that the engine and the trainer work at the same time."""
    transformers.logging.disable_progress_bar()
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"the device {name} cannot be used: {describe(error)}") from None
    if device.type == "cpu":
        cpu.keep_freed_memory()
    if threads or shared:
        torch.set_num_threads(threads or max(1, torch.get_num_threads() // 2))
    return device


def main_dtype(weights: Weights) -> torch.dtype:
    return DTYPES[chain.main_dtype(weights)]


def compute_dtype(precision: Precision, device: torch.device, weights: Weights) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if device.type != "cpu" and main_dtype(weights) == torch.bfloat16 else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def read_source(folder: Path, dtype: str, key: str = "model") -> dict[str, torch.Tensor]:
    """The tensors of a user's model, as a run's first version holds them."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # each file format and architecture fails in its own way
        raise InputError(f"config key {key}: {folder} cannot be loaded: {describe(error)}") from None
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(f"config key {key}: {folder} lacks tensors, among them {min(report['missing_keys'])}")
    return export(model)


def build(folder: Path, weights: Weights, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """The model that `folder` describes, with its own copy of the weights and with dropout off."""
    own = {name: from_torch(to_torch(tensor).clone()) for name, tensor in weights.items()}
    model: PreTrainedModel = view(folder, own, dtype).to(device)
    return model


def view(folder: Path, weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    """The model on the CPU. What needs no converting shares the bytes of `weights`, and must not be written to."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    state = {name: to_torch(tensor) for name, tensor in weights.items()}
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model: PreTrainedModel = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype).eval()
    return model


def exact_parameters(folder: Path, weights: Weights) -> dict[str, torch.Tensor]:
    """The weights under the model's own names, with no rounding. They must not be written to."""
    floats = {DTYPES[tensor.dtype] for tensor in weights.values() if DTYPES[tensor.dtype].is_floating_point}
    model = view(folder, weights, floats.pop() if len(floats) == 1 else torch.float32)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def own_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The model's state under its own names, with tied tensors once."""
    state = model.state_dict(keep_vars=True)
    # Transformers finds ties by storage, which says nothing of a sharded tensor, so it is shown a stand-in for each.
    stand_ins = {id(tensor): torch.empty(1) for tensor in state.values()}
    kept = remove_tied_weights_from_state_dict({name: stand_ins[id(it)] for name, it in state.items()}, model)
    return {name: state[name].detach() for name in kept}


def export(model: PreTrainedModel, instead: Mapping[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
    """The model's state under a checkpoint's names. `instead` replaces tensors, by the model's own names."""
    state = {name: (instead or {}).get(name, tensor) for name, tensor in own_tensors(model).items()}
    exported: dict[str, torch.Tensor] = revert_weight_conversion(model, state)
    return exported

"""The model under training.

The optimiser moves float32 master weights. The model computes with those weights rounded as they are published,
so it is the very policy that the engines sample from.
"""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from rollbook.consumers.models import forward, loading
from rollbook.consumers.models.conversion import DTYPES, from_torch, to_torch
from rollbook.consumers.trainer import grpo
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.config.train import TrainConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Metrics
from rollbook.schemas.samples import Group

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Learner:
    def __init__(
        self, folder: Path, first: Weights, config: TrainConfig, temperature: float, device: torch.device
    ) -> None:
        """Begin at `first`, the run's version 0, whose dtypes every later version keeps."""
        self._config, self._temperature, self._device = config, temperature, device
        self._folder = folder
        self._dtypes = {name: DTYPES[tensor.dtype] for name, tensor in first.items()}
        self._main_dtype = loading.main_dtype(first)
        dtype = loading.compute_dtype(config.precision, device, first)
        self.model = loading.build(folder, first, dtype, device)
        self._padded = forward.can_pad(self.model)
        exact = (
            self.model if dtype == torch.float32 else loading.build(folder, first, torch.float32, torch.device("cpu"))
        )
        self._masters = {name: p.detach().to(device, copy=True) for name, p in exact.named_parameters()}
        for name, parameter in self.model.named_parameters():
            self._masters[name].grad = torch.zeros_like(self._masters[name])
            parameter.requires_grad_().register_post_accumulate_grad_hook(partial(_hand_over, self._masters[name]))
        self._optimiser = torch.optim.AdamW(
            self._masters.values(), config.learning_rate, weight_decay=config.weight_decay, fused=True
        )

    def configure(self, config: TrainConfig, temperature: float) -> None:
        """Take the next steps under these settings."""
        self._config, self._temperature = config, temperature
        self._optimiser.param_groups[0].update(lr=config.learning_rate, weight_decay=config.weight_decay)

    def step(self, groups: Sequence[Group], number: int) -> Metrics:
        """One optimiser step. The loss is the mean over all of the batch's trained tokens."""
        started = time.monotonic()
        samples = [sample for group in groups for sample in group.samples if sample.reward is not None]
        tokens = sum(span.length for sample in samples for span in sample.mask if span.trained)
        self._optimiser.zero_grad(set_to_none=False)
        loss, clipped, mismatch, seen = self._accumulate(list(grpo.rows(groups)), tokens)
        norm = float(torch.nn.utils.clip_grad_norm_(self._masters.values(), self._config.max_gradient_norm))
        sound = math.isfinite(norm + loss + mismatch)
        if sound:
            self._optimiser.step()
            self._refresh()
            self._check(groups[0], number)
        return Metrics(
            reward=fmean(sample.reward or 0.0 for sample in samples) if samples else 0.0,
            lag=fmean(number - 1 - group.since for group in groups),
            loss=loss / max(tokens, 1) if sound else None,
            clip_fraction=clipped / seen if sound and seen else None,
            mismatch=mismatch / seen if sound and seen else None,
            gradient_norm=norm if sound else None,
            samples=len(samples),
            tokens=tokens,
            seconds=time.monotonic() - started,
            skipped=not sound,
        )

    def weights(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.dtype]]:
        """The tensors to publish, and the dtype that each is to be rounded to."""
        return loading.export(self.model, self._masters), self._dtypes

    def align(self, published: Weights) -> None:
        """Move each master that does not round to its published value onto that value."""
        exact = loading.build(self._folder, published, torch.float32, torch.device("cpu"))
        for name, parameter in exact.named_parameters():
            master, value = self._masters[name], parameter.detach().to(self._device)
            rounded = master.to(self._dtypes.get(name, self._main_dtype)).float()
            master.copy_(torch.where(rounded.view(torch.int32) == value.view(torch.int32), master, value))
        self._refresh()

    def state(self) -> dict[str, Tensor]:
        tensors = {"random/cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            tensors["random/cuda"] = torch.cuda.get_rng_state(self._device)
        for name, master in self._masters.items():
            tensors[f"master/{name}"] = master
            tensors |= {f"{key}/{name}": value for key, value in self._optimiser.state.get(master, {}).items()}
        return {name: from_torch(tensor) for name, tensor in tensors.items()}

    def restore(self, state: Weights) -> None:
        torch.set_rng_state(to_torch(state["random/cpu"]).clone())
        if self._device.type == "cuda" and "random/cuda" in state:
            torch.cuda.set_rng_state(to_torch(state["random/cuda"]).clone(), self._device)
        for name, master in self._masters.items():
            master.copy_(to_torch(state[f"master/{name}"]))
            if f"step/{name}" in state:
                moments = {key: to_torch(state[f"{key}/{name}"]).to(self._device, copy=True) for key in _MOMENTS}
                self._optimiser.state[master] = moments
        self._refresh()

    def _accumulate(self, rows: list[grpo.Row], tokens: int) -> list[float]:
        totals = torch.zeros(len(grpo.Terms._fields), dtype=torch.float64, device=self._device)
        for batch in grpo.micro_batches(rows, self._config.micro_batch_tokens, shared=self._padded):
            prompts, responses = [row.prompt for row in batch], [row.sample.tokens.tolist() for row in batch]
            logprobs = forward.score(self.model, prompts, responses, self._temperature, padded=self._padded)
            terms = grpo.terms(logprobs, batch, self._config.clip)
            (terms.loss / max(tokens, 1)).backward()
            totals += torch.stack([term.detach().double() for term in terms])
        sums: list[float] = totals.tolist()
        return sums

    @torch.no_grad()
    def _refresh(self) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.copy_(self._masters[name].to(self._dtypes.get(name, self._main_dtype)))

    @torch.no_grad()
    def _check(self, group: Group, number: int) -> None:
        """Weights can all be finite and still overflow inside the model."""
        ids = torch.tensor(group.prompt_tokens[None, :2].tolist(), device=self._device)
        if not self.model(input_ids=ids, use_cache=False).logits.isfinite().all():
            raise InputError(
                f"step {number} made the model's output NaN or infinite, and was neither published nor checkpointed; "
                "start a new run with a lower train.learning_rate"
            )


def _hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    """Sum gradients in float32, and free the model's own at once."""
    assert master.grad is not None and parameter.grad is not None
    master.grad += parameter.grad
    parameter.grad = None

"""The model under training, whole or sharded over ranks.

The optimiser moves float32 master weights. The model computes with those weights rounded as they are published,
so it is the very policy that the engines sample from. Each rank holds the same rows of both.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from rollbook.consumers.models import loading, sharding
from rollbook.consumers.models.conversion import DTYPES, from_torch, to_torch
from rollbook.consumers.trainer import rows, teachers
from rollbook.consumers.trainer.objective import Objective, Terms
from rollbook.consumers.trainer.ranks import ALONE, Ranks
from rollbook.consumers.trainer.rows import FILLER, Row
from rollbook.consumers.trainer.spreading import spread
from rollbook.consumers.trainer.teachers import Teacher
from rollbook.consumers.trainer.teachers.local import Local, score_rows
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.config import Config
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Metrics
from rollbook.schemas.samples import Group

_Convert = Callable[[torch.Tensor, torch.dtype], torch.Tensor]
_MOMENTS = ("exp_avg", "exp_avg_sq")
_SPLIT = ("master", *_MOMENTS)  # the kinds of state that each rank has its own rows of


class Learner:
    def __init__(
        self, folder: Path, first: Weights, config: Config, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        """Begin at `first`, the run's version 0, whose dtypes every later version keeps."""
        self._folder, self._first, self._device, self._ranks = folder, first, device, ranks
        if device.type == "cpu":  # or else threads add up the gradients of a shared prompt in any order
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        self._sharded, self._precision = ranks.size > 1, config.train.precision
        self._dtypes = {name: DTYPES[tensor.dtype] for name, tensor in first.items()}
        dtype, main = loading.compute_dtype(self._precision, device, first), loading.main_dtype(first)
        self.model, self._padded = sharding.place(folder, first, dtype, device, sharded=self._sharded, trained=True)
        self._parameters = dict(self.model.named_parameters())
        self._rounding = {name: self._dtypes.get(name, main) for name in self._parameters}
        self._masters = self._own_rows(first, spread)
        self._refresh()
        if not self._sharded:
            for name, parameter in self._parameters.items():
                self._masters[name].grad = torch.zeros_like(self._masters[name])
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, self._masters[name]))
        self._optimiser = torch.optim.AdamW(self._masters.values(), fused=True)
        self._teachers: dict[tuple[str, str | None], Teacher] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Take the next steps under these settings."""
        train = config.train
        self._config, self._objective = config, Objective(config)
        self._optimiser.param_groups[0].update(lr=train.learning_rate, weight_decay=train.weight_decay)
        wanted: list[tuple[str, str | None]] = [("teacher", train.teacher)] if train.teacher else []
        wanted += [("reference", train.reference)] if train.kl or train.reference else []
        self._teachers = {it: self._teachers.get(it) or self._load_teacher(*it) for it in wanted}

    def step(self, groups: Sequence[Group], number: int) -> Metrics:
        """One optimiser step. Every rank is given the whole batch, and returns the whole batch's metrics."""
        started = time.monotonic()
        batch = rows.rows_of(groups, self._objective.advantages)
        totals = rows.totals(batch)
        divisor = self._objective.divisor(totals)
        loss, clipped, kl, seen, mismatch, compared = self._accumulate(self._own_batches(batch), divisor)
        norm = self._clip_gradients()
        sound = math.isfinite(norm + loss + mismatch)
        if sound:
            self._optimiser.step()
            self._refresh()
            self._check(groups[0], number)
        referred = any(role == "reference" for role, _ in self._teachers)
        return Metrics(
            reward=totals.reward,
            lag=fmean(number - 1 - group.since for group in groups),
            loss=loss / divisor if sound else None,
            clip_fraction=clipped / seen if sound and seen else None,
            mismatch=mismatch / compared if sound and compared else None,
            gradient_norm=norm if sound else None,
            samples=len(batch),
            tokens=totals.tokens,
            seconds=time.monotonic() - started,
            skipped=not sound,
            kl=kl / seen if sound and seen and referred else None,
        )

    def weights(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.dtype]]:
        """The tensors to publish, which only the first rank gets, and the dtype that each is to be rounded to."""
        if self._sharded:
            return sharding.export(self.model, self._rounding, keep=self._ranks.rank == 0), self._dtypes
        return loading.export(self.model, self._masters), self._dtypes

    def align(self, published: Weights) -> None:
        """Move each master that does not round to its published value onto that value."""
        for name, value in self._own_rows(published, torch.Tensor.to).items():
            master = self._masters[name]
            rounded = master.to(self._rounding[name]).float()
            master.copy_(torch.where(rounded.view(torch.int32) == value.view(torch.int32), master, value))
        self._refresh()

    def state(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint."""
        tensors = {"random/cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            tensors["random/cuda"] = torch.cuda.get_rng_state(self._device)
        for name, master in self._masters.items():
            tensors[f"master/{name}"] = master
            tensors |= {f"{key}/{name}": value for key, value in self._optimiser.state.get(master, {}).items()}
        return {name: from_torch(it) for name, it in tensors.items() if self._ranks.rank == 0 or _is_split(name)}

    def wanted_rows(self, name: str, count: int) -> slice:
        """Which of the rows of a checkpoint's tensor `restore` takes."""
        return sharding.own_rows(count, self._ranks.rank, self._ranks.size) if _is_split(name) else slice(0, count)

    def restore(self, state: Weights) -> None:
        torch.set_rng_state(to_torch(state["random/cpu"]).clone())
        if self._device.type == "cuda" and "random/cuda" in state:
            torch.cuda.set_rng_state(to_torch(state["random/cuda"]).clone(), self._device)
        for name, master in self._masters.items():
            master.copy_(to_torch(state[f"master/{name}"]))
            if f"step/{name}" in state:
                saved = {key: to_torch(state[f"{key}/{name}"]) for key in ("step", *_MOMENTS)}
                self._optimiser.state[master] = {key: it.to(self._device, copy=True) for key, it in saved.items()}
        self._refresh()

    def _own_rows(self, weights: Weights, convert: _Convert) -> dict[str, torch.Tensor]:
        """This rank's part of each parameter, in float32. `convert` is given it whole, with its published dtype."""
        own = {}
        for name, tensor in loading.exact_parameters(self._folder, weights).items():
            whole = convert(tensor, self._rounding[name])
            part = whole[self.wanted_rows("master/", len(whole))] if self._sharded else whole
            own[name] = part.to(self._device, torch.float32, copy=True)
        return own

    def _load_teacher(self, role: str, name: str | None) -> Teacher:
        if name is None:
            return Local(self._folder, self._first, self._precision, self._device, sharded=self._sharded)
        return teachers.load(f"train.{role}", name, self._config, self._folder, self._device, sharded=self._sharded)

    def _own_batches(self, batch: list[Row]) -> list[list[Row]]:
        budget = self._config.train.micro_batch_tokens
        shares = rows.runs(list(filter(self._objective.needs, batch)), self._ranks.size)
        cut = [list(rows.micro_batches(share, budget, shared=self._padded)) for share in shares]
        own = rows.in_step(cut, self._ranks.rank)
        # Responses of one token take a pass fewer through the model, which would put the ranks out of step.
        return [[*it, FILLER] if self._sharded and all(len(r.sample.tokens) == 1 for r in it) else it for it in own]

    def _accumulate(self, batches: list[list[Row]], divisor: int) -> list[float]:
        temperature = self._config.rollout.temperature
        self._optimiser.zero_grad(set_to_none=self._sharded)
        theirs = {role: teacher.score(batches, temperature) for (role, _), teacher in self._teachers.items()}
        totals = torch.zeros(len(Terms._fields), dtype=torch.float64, device=self._device)
        for index, batch in enumerate(batches):
            logprobs = score_rows(self.model, batch, temperature, padded=self._padded)
            terms = self._objective.terms(logprobs, batch, **{role: it[index] for role, it in theirs.items()})
            (terms.loss / (divisor / self._ranks.size)).backward()  # FSDP2 takes the mean over ranks
            totals += torch.stack([term.detach().double() for term in terms])
        if self._sharded:
            for name, parameter in self._parameters.items():
                master, gradient, parameter.grad = self._masters[name], parameter.grad, None
                master.grad = torch.zeros_like(master) if gradient is None else sharding.local(gradient)
        sums: list[float] = self._ranks.total(totals).tolist()
        return sums

    def _clip_gradients(self) -> float:
        masters = list(self._masters.values())
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if self._sharded:
            norm = self._ranks.total(norm.double().square()).sqrt().float()
        torch.nn.utils.clip_grads_with_norm_(masters, self._config.train.max_gradient_norm, norm)
        return float(norm)

    def _refresh(self) -> None:
        for name, parameter in self._parameters.items():
            sharding.local(parameter).copy_(self._masters[name].to(self._rounding[name]))

    @torch.no_grad()
    def _check(self, group: Group, number: int) -> None:
        """Weights can all be finite and still overflow inside the model."""
        ids = torch.tensor(group.prompt_tokens[None, :2].tolist(), device=self._device)
        if not self.model(input_ids=ids, use_cache=False).logits.isfinite().all():
            raise InputError(
                f"step {number} made the model's output NaN or infinite, and was neither published nor checkpointed; "
                "start a new run with a lower train.learning_rate"
            )


def _is_split(name: str) -> bool:
    return name.partition("/")[0] in _SPLIT


def _hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    """Sum gradients in float32, and free the model's own at once."""
    assert master.grad is not None and parameter.grad is not None
    master.grad += parameter.grad
    parameter.grad = None

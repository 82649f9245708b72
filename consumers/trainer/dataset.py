"""Recorded batches as tensors, for a trainer of one's own. A batch is the same on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from rollbook.consumers.models import forward
from rollbook.consumers.trainer import losses, rows
from rollbook.consumers.trainer.rows import Advantages, Row
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Cursor
from rollbook.schemas.samples import Group

FORMAT = 1


class Step(NamedTuple):
    number: int
    groups: list[Group]
    cursor: Cursor  # save it with the model, to go on after this step


@dataclass(frozen=True)
class MicroBatch:
    """Prompts and responses: a line each if padded, and all in one line if packed. Each tensor has the same shape."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    loss_mask: Tensor  # true at the response tokens that are trained
    logprobs: Tensor  # the engine's, of the token at the same place; 0 outside responses, and NaN if unknown
    advantages: Tensor
    row: Tensor  # the token's place in `rows`; -1 at padding
    rows: Sequence[Row]
    packed: bool
    temperature: float

    @property
    def inputs(self) -> dict[str, Any]:
        """For a Hugging Face model. It finds the ends of packed samples only if it has no mask and no cache."""
        extra = {"position_ids": self.position_ids} if self.packed else {"attention_mask": self.attention_mask}
        return {"input_ids": self.input_ids, "use_cache": False, **extra}

    @property
    def cu_seqlens(self) -> Tensor:
        """Where each packed sample starts, and where the last ends."""
        lengths = torch.tensor([0, *(row.length for row in self.rows)], device=self.input_ids.device)
        return lengths.cumsum(0, dtype=torch.int32)

    def to(self, device: torch.device | str) -> "MicroBatch":
        moved: dict[str, Any] = {name: it.to(device) for name, it in vars(self).items() if isinstance(it, Tensor)}
        return replace(self, **moved)

    def score(self, logits: Tensor) -> Tensor:
        """The model's logprobs of the trained tokens, at the sampling temperature, laid out like `logprobs`."""
        wanted = self.loss_mask[:, 1:]
        picked = forward.pick(logits[:, :-1][wanted], self.input_ids[:, 1:][wanted], self.temperature)
        return torch.zeros_like(self.logprobs).masked_scatter(self.loss_mask, picked)


@dataclass(frozen=True)
class Share:
    """One rank's part of a step. Every rank has as many micro-batches, and the counts are those of the whole batch."""

    step: int
    micro_batches: list[MicroBatch]
    tokens: int  # that are trained
    samples: int
    reward: float  # the mean
    groups: list[Group]


class _State(Struct):
    format: int
    run: str
    cursor: Cursor


class Dataset(IterableDataset[Share]):
    """Gives a `Share` for each step. Samples with no reward are left out."""

    def __init__(
        self,
        batches: Callable[[Cursor], Iterator[Step]],
        manifest: Manifest,
        *,
        rank: int = 0,
        ranks: int = 1,
        max_tokens: int | None = None,
        packed: bool = False,
        pad_token: int = 0,
        advantages: Advantages = losses.standardised,
    ) -> None:
        self._budget = manifest.config.train.micro_batch_tokens if max_tokens is None else max_tokens
        if not 0 <= rank < ranks:
            raise InputError(f"there is no rank {rank} among {ranks}: they are counted from 0")
        if self._budget < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}")
        self._batches, self._manifest, self._rank, self._ranks = batches, manifest, rank, ranks
        self._packed, self._pad_token, self._advantages = packed, pad_token, advantages
        self._cursor = Cursor()

    @property
    def step(self) -> int:
        """The last step that was given out."""
        return self._cursor.count

    def __iter__(self) -> Iterator[Share]:
        if get_worker_info():
            raise InputError("use num_workers=0: a batch read ahead would be recorded, and saved, before it is trained")
        for step in self._batches(self._cursor):
            share = self._share(step)
            self._cursor = step.cursor
            yield share

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank. Save them with a model that has taken `step`."""
        state: dict[str, Any] = msgspec.to_builtins(_State(FORMAT, self._manifest.id, self._cursor))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            saved = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise InputError(f"this is not what a dataset's state_dict() returns: {error}") from None
        if saved.format != FORMAT:
            raise InputError(f"the dataset's state has format {saved.format}; upgrade Rollbook to read it")
        origin = self._manifest.origin
        if saved.run != self._manifest.id and not (origin and saved.cursor.count <= origin.step):
            raise InputError("the dataset's state was saved in another run")
        self._cursor = saved.cursor

    def _share(self, step: Step) -> Share:
        batch = rows.rows_of(step.groups, self._advantages)
        cut = [
            rows.packed_batches(it, self._budget)
            if self._packed
            else list(rows.micro_batches(it, self._budget, shared=False))
            for it in rows.dealt(batch, self._ranks)
        ]
        temperature = self._manifest.config_at(step.number).rollout.temperature
        own = [self._collate(it, temperature) for it in rows.in_step(cut, self._rank)]
        return Share(step.number, own, *rows.totals(batch), step.groups)

    def _collate(self, batch: Sequence[Row], temperature: float) -> MicroBatch:
        lengths = [row.length for row in batch]
        shape = (1, sum(lengths)) if self._packed else (len(batch), max(lengths))
        ids, place = np.full(shape, self._pad_token, np.int64), np.full(shape, -1, np.int64)
        positions, trained = np.zeros(shape, np.int64), np.zeros(shape, bool)
        logprobs, advantages = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        end = 0
        for index, row in enumerate(batch):
            line, start = (0, end) if self._packed else (index, 0)
            middle, end = start + len(row.prompt), start + row.length
            ids[line, start:middle], ids[line, middle:end] = row.prompt, row.sample.tokens
            place[line, start:end], positions[line, start:end] = index, np.arange(row.length)
            trained[line, middle:end], logprobs[line, middle:end] = row.sample.loss_mask(), row.sample.logprobs
            advantages[line, middle:end] = row.advantage * trained[line, middle:end]
        arrays = (ids, (place >= 0).astype(np.int64), positions, trained, logprobs, advantages, place)
        return MicroBatch(*map(torch.from_numpy, arrays), batch, self._packed, temperature)  # type: ignore[call-arg, arg-type]

"""Samples that go through the model together, a token at a time."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.nn.functional import pad as widen
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from rollbook.consumers.models import forward
from rollbook.consumers.models.forward import Tokens

_SPARE_COLUMNS = 32


class Cohort(Protocol):
    logits: torch.Tensor  # for each row's next token

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Keep only these rows, and run one more token of each."""


class _RoomyLayer(DynamicLayer):
    """Keys and values with columns to spare, so that a token is added without copying all before it."""

    def __init__(self, layer: DynamicLayer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.is_initialized = layer.keys, layer.values, True
        self._room: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None and self.values is not None
        start, stop = self.keys.shape[2], self.keys.shape[2] + key_states.shape[2]
        # Rows that join or leave put other tensors in place of the views of `_room`.
        if not self._room or self._room[0].data_ptr() != self.keys.data_ptr() or stop > self._room[0].shape[2]:
            self._room = [widen(it, (0, 0, 0, stop - start + _SPARE_COLUMNS)) for it in (self.keys, self.values)]
        self._room[0][:, :, start:stop], self._room[1][:, :, start:stop] = key_states, value_states
        self.keys, self.values = self._room[0][:, :, :stop], self._room[1][:, :, :stop]
        return self.keys, self.values


class PaddedCohort:
    """Rows of any lengths, padded on the left. More can join at any time."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[tuple[int, ...]], begun: Sequence[Tokens]) -> None:
        self._model = model
        self._cache, self._mask, self.logits = forward.run_prompts(model, prompts)
        if any(begun):
            ids, real = forward.pad(begun, model.device)
            last = real & ~widen(real[:, 1:], (0, 1))
            self._mask = torch.cat([self._mask, real], 1)
            self.logits[real[:, 0]] = forward.run(model, self._cache, ids, self._mask, last).flatten(0, -2)
            self._pad_on_the_left()
        self._cache.layers = [_RoomyLayer(layer) for layer in self._cache.layers]

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        if len(rows) < len(self._mask):
            kept = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]
            self._resize(int(self._mask.sum(1).max()))
        self._mask = widen(self._mask, (0, 1), value=True)
        ids = torch.tensor(tokens, device=self._mask.device)[:, None]
        self.logits = forward.run(self._model, self._cache, ids, self._mask, 1)[:, 0]

    def absorb(self, other: "PaddedCohort") -> None:
        """Put the other's rows after these."""
        columns = max(self._mask.shape[1], other._mask.shape[1])
        self._resize(columns)
        other._resize(columns)
        for layer, more in zip(self._cache.layers, other._cache.layers, strict=True):
            layer.keys, layer.values = torch.cat([layer.keys, more.keys]), torch.cat([layer.values, more.values])
        self._mask, self.logits = torch.cat([self._mask, other._mask]), torch.cat([self.logits, other.logits])

    def _resize(self, columns: int) -> None:
        """Add or cut padding on the left."""
        if extra := columns - self._mask.shape[1]:
            self._mask = widen(self._mask, (extra, 0))
            for layer in self._cache.layers:
                layer.keys, layer.values = widen(layer.keys, (0, 0, extra, 0)), widen(layer.values, (0, 0, extra, 0))

    def _pad_on_the_left(self) -> None:
        order = self._mask.to(torch.uint8).argsort(dim=1, stable=True)
        self._mask, index = self._mask.gather(1, order), order[:, None, :, None]
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys.take_along_dim(index, 2), layer.values.take_along_dim(index, 2)


class EvenCohort:
    """Rows of one length, for models that cannot be padded. The model keeps whatever cache it likes, or none."""

    logits: torch.Tensor

    def __init__(self, model: PreTrainedModel, contexts: Sequence[tuple[int, ...]]) -> None:
        self._model = model
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        distinct = {context: row for row, context in enumerate(dict.fromkeys(contexts))}
        self._ids = torch.tensor(list(distinct), device=model.device)
        self._cache: Any = None
        self._run()
        self._select([distinct[context] for context in contexts])

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        if len(rows) < len(self._ids):
            self._select(rows)
        self._ids = torch.cat([self._ids, torch.tensor(tokens, device=self._ids.device)[:, None]], 1)
        self._run()

    def _select(self, rows: list[int]) -> None:
        kept = torch.tensor(rows, device=self._ids.device)
        self._ids, self.logits = self._ids[kept], self.logits[kept]
        if self._cache is not None:
            self._cache.reorder_cache(kept)

    def _run(self) -> None:
        inputs = (
            {"input_ids": self._ids} if self._cache is None else {"input_ids": self._ids[:, -1:], "cache": self._cache}
        )
        output = self._model(**inputs, **self._options, use_cache=True)
        self.logits = output.logits[:, -1]
        self._cache = output.get("cache") if isinstance(output.get("cache"), Cache) else None

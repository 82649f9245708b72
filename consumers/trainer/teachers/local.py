"""A teacher that the trainer runs itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rollbook.consumers.models import forward, loading, sharding
from rollbook.consumers.trainer.rows import Row
from rollbook.consumers.trainer.teachers.vocabulary import Batches, Speller, Vocabulary
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config.values import Precision


class Local:
    """Implements `Teacher` on the trainer's own devices."""

    def __init__(
        self,
        folder: Path,
        weights: Weights,
        precision: Precision,
        device: torch.device,
        *,
        sharded: bool,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        dtype = loading.compute_dtype(precision, device, weights)
        self._model, self._padded = sharding.place(folder, weights, dtype, device, sharded=sharded, trained=False)
        self._check = vocabulary and (vocabulary, Speller(vocabulary.key, folder))

    @torch.no_grad()
    def score(self, batches: Batches, temperature: float) -> list[torch.Tensor]:
        if self._check:
            vocabulary, spell = self._check
            vocabulary.compare(ids := vocabulary.unseen(batches), spell(ids))
        return [score_rows(self._model, batch, temperature, padded=self._padded) for batch in batches]


def score_rows(model: Any, rows: Sequence[Row], temperature: float, *, padded: bool) -> torch.Tensor:
    prompts, responses = [row.prompt for row in rows], [row.sample.tokens.tolist() for row in rows]
    return forward.score(model, prompts, responses, temperature, padded=padded)

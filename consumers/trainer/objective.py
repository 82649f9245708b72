"""What a step minimises: the config's algorithm, with its corrections, averaged over the whole batch."""

import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollbook.consumers.trainer import losses
from rollbook.consumers.trainer.losses import ALGORITHMS, Algorithm, Losses, Tokens
from rollbook.consumers.trainer.rows import Row, Totals
from rollbook.infra import imports
from rollbook.schemas.config import Config
from rollbook.schemas.errors import InputError, describe


class Terms(NamedTuple):
    """Sums over trained tokens."""

    loss: Tensor
    clipped: Tensor
    kl: Tensor
    tokens: Tensor
    mismatch: Tensor
    compared: Tensor  # tokens whose stored logprob is known


class Objective:
    def __init__(self, config: Config) -> None:
        train = self._config = config.train
        self._max_new_tokens = config.rollout.max_new_tokens
        self._algorithm = ALGORITHMS.get(train.loss) or _users_own(train.loss, train.folder or ".")
        self._average = self._algorithm.average if train.average == "auto" else train.average
        self.advantages = self._algorithm.advantages
        low, high = self._algorithm.clip
        if train.clip is not None:
            low, high = train.clip, high if train.loss == "dapo" else train.clip
        self._clip = (1 - low, 1 + (high if train.clip_high is None else train.clip_high))

    def needs(self, row: Row) -> bool:
        """Whether the row can have a gradient."""
        return bool(row.advantage or self._config.kl) or not self._algorithm.by_advantage

    def divisor(self, totals: Totals) -> int:
        """What turns the sum of the micro-batches' losses into the batch's."""
        by = {"tokens": totals.tokens, "samples": totals.samples, "constant": totals.samples * self._max_new_tokens}
        return max(by[self._average], 1)

    def terms(
        self, logprobs: Tensor, rows: Sequence[Row], teacher: Tensor | None = None, reference: Tensor | None = None
    ) -> Terms:
        """Each tensor given has a value for every response token of the rows, whether it is trained or not."""

        def column(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values).to(logprobs.device)

        trained = column(np.flatnonzero(np.concatenate([row.sample.loss_mask() for row in rows])))
        place = column(np.repeat(np.arange(len(rows)), [row.trained for row in rows]))
        stored = column(np.concatenate([row.sample.logprobs for row in rows]))[trained]
        logprobs, cap = logprobs[trained], self._config.importance_cap
        sampled = torch.where(stored.isnan(), logprobs.detach(), stored)  # imported data may lack them
        tokens = Tokens(
            logprobs,
            logprobs.detach() if cap else sampled,
            column(np.array([row.advantage for row in rows], np.float32))[place],
            place,
            rows,
            self._clip,
            None if teacher is None else teacher[trained],
            None if reference is None else reference[trained],
        )
        values, clipped = self._algorithm.loss(tokens) if len(trained) else (logprobs, logprobs)
        if cap:
            values = values * losses.truncated_weights(logprobs, sampled, cap)
        kl = logprobs[:0] if tokens.reference is None else losses.kl(logprobs, tokens.reference)
        if self._config.kl:
            values = values + self._config.kl * kl
        if self._average == "samples":
            values = values / tokens.lengths * column(np.array([row.weight for row in rows], np.float32))[place]
        mismatch = (logprobs.detach() - sampled).abs().sum()
        return Terms(values.sum(), clipped.sum(), kl.sum(), (place >= 0).sum(), mismatch, (~stored.isnan()).sum())


@cache
def _users_own(name: str, folder: str) -> Algorithm:
    try:
        function = imports.load(name, folder)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(f"config key train.loss: {name} cannot be loaded: {describe(error)}") from None
    if not callable(function):
        raise InputError(f"config key train.loss: {name} is not a function")
    return Algorithm(partial(_checked, function, name), by_advantage=False)


def _checked(function: Callable[[Tokens], object], name: str, tokens: Tokens) -> Losses:
    try:
        result = function(tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        line = "".join(f", in line {frame.lineno}," for frame in frames)
        raise InputError(f"the loss {name}{line} raised {describe(error)}") from None
    values, clipped = result if isinstance(result, Losses) else (result, tokens.row[:0])
    if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
        found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(f"the loss {name} returned {found}; return one value for each token, with no sum or mean")
    if not values.requires_grad:
        raise InputError(f"the loss {name} has no gradient: it must be computed from tokens.logprobs, not detached")
    return Losses(values, clipped)

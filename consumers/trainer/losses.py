"""The algorithms. A loss gives one value for each token, so that no way of cutting up a batch can change it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbook.consumers.trainer.rows import Advantages, Row
from rollbook.schemas.config.train import Average

_LARGEST_EXPONENT = 20  # it only keeps a ratio finite


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of some whole samples, one sample after another. Each tensor has a value for each token."""

    logprobs: Tensor  # under the weights in training; the gradient goes through these
    sampled: Tensor  # the logprobs that ratios are taken against
    advantages: Tensor
    row: Tensor  # the token's place in `rows`
    rows: Sequence[Row]
    clip: tuple[float, float]  # the bounds of a ratio
    teacher: Tensor | None = None
    reference: Tensor | None = None

    @property
    def lengths(self) -> Tensor:
        """How many trained tokens each token's sample has."""
        return self.row.bincount()[self.row]

    def sample_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its sample."""
        return values.new_zeros(len(self.rows)).index_add(0, self.row, values)[self.row] / self.lengths


class Losses(NamedTuple):
    values: Tensor
    clipped: Tensor  # true where the clip took the gradient away


def standardised(rewards: Sequence[float]) -> list[float]:
    """Rewards less their group's mean, in standard deviations."""
    values, scale = _deviations(rewards)
    result: list[float] = (values / (values.std(ddof=1) + 1e-6 / scale) if values.any() else values).tolist()
    return result


def centred(rewards: Sequence[float]) -> list[float]:
    """Rewards less their group's mean."""
    values, scale = _deviations(rewards)
    result: list[float] = (values * scale).tolist()
    return result


def _deviations(rewards: Sequence[float]) -> tuple[np.ndarray, float]:
    """In units of the largest reward, so that nothing overflows. Rewards that differ by rounding alone give zeros."""
    values = np.array(rewards, np.float64)
    scale = float(np.abs(values).max())
    if scale == 0 or np.ptp(values := values / scale) <= 1e-12:
        return np.zeros(len(values)), 1.0
    return values - values.mean(), scale


def clipped(log_ratio: Tensor, advantages: Tensor, clip: tuple[float, float]) -> Losses:
    """PPO's surrogate."""
    ratio = log_ratio.clamp(max=_LARGEST_EXPONENT).exp()
    plain, bounded = ratio * advantages, ratio.clamp(*clip) * advantages
    return Losses(-torch.where(bounded < plain, bounded, plain), bounded < plain)


def grpo(tokens: Tokens) -> Losses:
    return clipped(tokens.logprobs - tokens.sampled, tokens.advantages, tokens.clip)


def gspo(tokens: Tokens) -> Losses:
    """A sample has one ratio, the geometric mean of its tokens', and is clipped whole."""
    return clipped(tokens.sample_mean(tokens.logprobs - tokens.sampled), tokens.advantages, tokens.clip)


def distill(tokens: Tokens) -> Losses:
    """The reverse KL to the teacher, as a policy gradient: a token's advantage is how much likelier it is there."""
    assert tokens.teacher is not None
    return clipped(tokens.logprobs - tokens.sampled, tokens.teacher - tokens.logprobs.detach(), tokens.clip)


def truncated_weights(logprobs: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling: constants that correct for what the engine sampled from."""
    return (logprobs.detach() - sampled).exp().clamp(max=cap)


def kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the KL from the reference that is unbiased and never negative: r - 1 - log r."""
    log_ratio = (reference - logprobs).clamp(max=_LARGEST_EXPONENT)
    return log_ratio.expm1() - log_ratio


class Algorithm(NamedTuple):
    loss: Callable[[Tokens], Losses]
    advantages: Advantages = standardised
    average: Average = "tokens"
    clip: tuple[float, float] = (0.2, 0.2)  # below and above 1
    by_advantage: bool = True  # a sample whose advantage is 0 then has no gradient, and need not be run


ALGORITHMS = {
    "grpo": Algorithm(grpo),
    "dr_grpo": Algorithm(grpo, centred, "constant"),
    "dapo": Algorithm(grpo, clip=(0.2, 0.28)),
    "gspo": Algorithm(gspo, average="samples", clip=(3e-4, 4e-4)),
    "distill": Algorithm(distill, by_advantage=False),
}

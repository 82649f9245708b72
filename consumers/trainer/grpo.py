"""The GRPO objective, and how a batch is cut up without changing it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollbook.schemas.samples import Group, Sample


class Row(NamedTuple):
    prompt: tuple[int, ...]
    sample: Sample
    advantage: float


class Terms(NamedTuple):
    """Sums over trained tokens."""

    loss: torch.Tensor
    clipped: torch.Tensor
    mismatch: torch.Tensor
    tokens: torch.Tensor


def advantages(rewards: Sequence[float]) -> list[float]:
    """Rewards less their group's mean, in standard deviations. Rewards that differ by rounding alone give zeros."""
    values = np.array(rewards, np.float64)
    scale = np.abs(values).max(initial=0)
    if scale == 0 or np.ptp(values := values / scale) <= 1e-12:
        return [0.0] * len(values)
    result: list[float] = ((values - values.mean()) / (values.std(ddof=1) + 1e-6 / scale)).tolist()
    return result


def rows(groups: Sequence[Group]) -> Iterator[Row]:
    """The samples that have a gradient. Within a group they come by length, so that neighbours need little padding."""
    for group in groups:
        prompt = tuple(group.prompt_tokens.tolist())
        samples = [sample for sample in group.samples if sample.reward is not None]
        scored = zip(samples, advantages([sample.reward or 0.0 for sample in samples]), strict=True)
        yield from sorted((Row(prompt, s, a) for s, a in scored if a), key=lambda row: len(row.sample.tokens))


def micro_batches(batch: Sequence[Row], budget: int, *, shared: bool) -> Iterator[list[Row]]:
    """Runs of rows that, with padding, put at most `budget` tokens through the model. A longer row goes alone."""
    current: list[Row] = []
    prompts = longest_prompt = longest_response = 0
    for row in batch:
        prompts += not (shared and current and current[-1].prompt == row.prompt)
        longest_prompt = max(longest_prompt, len(row.prompt))
        longest_response = max(longest_response, len(row.sample.tokens))
        if current and prompts * longest_prompt + (len(current) + 1) * longest_response > budget:
            yield current
            current, prompts, longest_prompt, longest_response = [], 1, len(row.prompt), len(row.sample.tokens)
        current.append(row)
    if current:
        yield current


def terms(logprobs: torch.Tensor, batch: Sequence[Row], clip: float) -> Terms:
    """The clipped objective of the rows' tokens, whose ratios are taken against the logprobs that the engine gave."""
    lengths = [len(row.sample.tokens) for row in batch]
    columns = [
        np.concatenate([row.sample.logprobs for row in batch]),
        np.repeat(np.array([row.advantage for row in batch], np.float32), lengths),
        np.concatenate([row.sample.loss_mask() for row in batch]),
    ]
    sampled, advantage, trained = (torch.from_numpy(column).to(logprobs.device) for column in columns)
    sampled = torch.where(sampled.isnan(), logprobs.detach(), sampled)  # imported data may lack them
    difference, advantage = (logprobs - sampled)[trained], advantage[trained]
    ratio = difference.clamp(max=20).exp()  # the bound only keeps it finite
    plain, clipped = ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
    loss = -torch.where(clipped < plain, clipped, plain).sum()
    return Terms(loss, (clipped < plain).sum(), difference.detach().abs().sum(), trained.sum())

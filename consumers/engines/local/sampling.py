"""Picks tokens. A draw depends only on its sample's seed and position, so batching and resuming do not change it."""

import struct
from collections.abc import Sequence

import torch
import xxhash

from rollbook.consumers.models.forward import logprobs


def uniform(seed: int, position: int) -> float:
    return (xxhash.xxh3_64_intdigest(struct.pack("<q", position), seed % 2**64) >> 11) / 2**53


def sample(
    logits: torch.Tensor, temperatures: Sequence[float], top_ps: Sequence[float], uniforms: Sequence[float]
) -> tuple[list[int], list[float]]:
    """A token for each row, and its logprob. A row of logits that is not finite gives a logprob that is not."""
    temperature, top_p, chance = torch.tensor([temperatures, top_ps, uniforms], dtype=torch.float64)[:, :, None]
    distribution = logprobs(logits, temperature.to(torch.float32))
    weights = distribution.exp()
    if min(top_ps) < 1:
        ranked, order = weights.sort(dim=-1, descending=True, stable=True)
        top_p = top_p.to(weights)
        outside = (ranked.cumsum(-1) - ranked >= top_p) & (top_p < 1)
        weights = weights.masked_fill(torch.zeros_like(outside).scatter(1, order, outside), 0)
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, chance.to(logits.device) * cumulative[:, -1:], right=True)
    if min(temperatures) == 0:
        tokens = torch.where(temperature.to(logits.device) == 0, distribution.argmax(-1, keepdim=True), tokens)
    tokens = tokens.clamp(max=logits.shape[1] - 1)
    return tokens[:, 0].tolist(), distribution.gather(1, tokens)[:, 0].tolist()

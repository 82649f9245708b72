"""Forward passes, written once so that the engine and the trainer compute the same logprobs.

Where a model allows it, each prompt runs once and its samples go on from a copy of its cache. Prompts are padded on
the left and what follows them on the right, so that every row's real tokens stand together.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

Tokens = Sequence[int]


class Prefix(NamedTuple):
    """Tokens that a model has run, a row for each sample."""

    cache: Any
    mask: torch.Tensor  # [rows, columns], true at real tokens
    logits: torch.Tensor  # [rows, vocabulary], for the token that comes next


def can_pad(model: PreTrainedModel) -> bool:
    """Whether the model's whole memory is attention's keys and values, at positions that it can be told."""
    if not {"position_ids", "cache", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys():
        return False
    with torch.inference_mode():
        cache = model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=True).get("cache")
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else [None]
    return all(type(it) in (DynamicLayer, DynamicSlidingWindowLayer) and it.get_seq_length() == 2 for it in layers)


def pad(rows: Sequence[Tokens], device: torch.device, *, left: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows as a matrix, and the mask of their real tokens."""
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.zeros(mask.shape, dtype=torch.long)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids.to(device), mask.to(device)


def run_prompts(model: PreTrainedModel, prompts: Sequence[tuple[int, ...]]) -> Prefix:
    """Run each distinct prompt once, and return a row for each one given."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    ids, mask = pad(list(distinct), model.device, left=True)
    cache = DynamicCache()  # without a config it keeps every position, even for sliding windows
    logits = run(model, cache, ids, mask, 1)[:, 0]
    owners = torch.tensor([distinct[prompt] for prompt in prompts], device=model.device)
    cache.reorder_cache(owners)  # type: ignore[arg-type]
    return Prefix(cache, mask[owners], logits[owners])


def run(model: PreTrainedModel, cache: Any, ids: torch.Tensor, mask: torch.Tensor, keep: Any) -> torch.Tensor:
    """Add `ids` to the cache and return the logits that `keep` picks. `mask` covers the cache and `ids`."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    logits: torch.Tensor = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=keep
    ).logits
    return logits


def logprobs(logits: torch.Tensor, temperature: float | torch.Tensor) -> torch.Tensor:
    """The distribution that is sampled from and trained. For greedy decoding it is the model's own."""
    scale = torch.as_tensor(temperature, dtype=torch.float32, device=logits.device)
    return torch.log_softmax(logits.float() / torch.where(scale > 0, scale, 1.0), dim=-1)


def score(
    model: PreTrainedModel,
    prompts: Sequence[tuple[int, ...]],
    responses: Sequence[Tokens],
    temperature: float,
    *,
    padded: bool,
) -> torch.Tensor:
    """The logprob of every response token, one response after another."""
    targets, real = pad(responses, model.device)
    if not padded:
        ids, mask = pad([[*p, *r[:-1]] for p, r in zip(prompts, responses, strict=True)], model.device)
        starts = torch.tensor([len(prompt) - 1 for prompt in prompts], device=model.device)
        wanted = mask & (torch.arange(mask.shape[1], device=model.device) >= starts[:, None])
        return pick(
            model(input_ids=ids, attention_mask=mask, use_cache=False).logits[wanted], targets[real], temperature
        )
    prefix = run_prompts(model, prompts)
    scores = torch.zeros(real.shape, device=model.device)
    scores[:, 0] = pick(prefix.logits, targets[:, 0], temperature)
    if real.shape[1] > 1:
        later = real[:, 1:].contiguous()
        logits = run(model, prefix.cache, targets[:, :-1], torch.cat([prefix.mask, later], 1), later)
        scores[:, 1:][later] = pick(logits.flatten(0, -2), targets[:, 1:][later], temperature)
    return scores[real]


def pick(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    return logprobs(logits, temperature).gather(1, tokens[:, None])[:, 0]

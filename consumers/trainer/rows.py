"""A batch as rows, and the ways of cutting it up. None of them changes the gradient."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, compress
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rollbook.schemas.errors import InputError
from rollbook.schemas.samples import Group, MaskSpan, Sample

Advantages = Callable[[Sequence[float]], Sequence[float]]


class Row(NamedTuple):
    prompt: tuple[int, ...]
    sample: Sample
    advantage: float
    group: Group | None = None
    weight: float = 1.0  # its share of its rollout, by trained tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.sample.tokens)

    @property
    def trained(self) -> int:
        return sum(span.length for span in self.sample.mask if span.trained)


class Totals(NamedTuple):
    """Of a whole batch, on every rank."""

    tokens: int  # that are trained
    samples: int  # that have such a token; those of one rollout count as one
    reward: float  # the mean


# Sharded ranks must all run the model equally often. One with nothing to do runs this, in which no token is trained.
FILLER = Row((0,), Sample(0, 0, np.zeros(2, np.int32), np.zeros(2, np.float32), (), (MaskSpan(False, 2),)), 0.0)


def rows_of(groups: Sequence[Group], advantages: Advantages) -> list[Row]:
    """The samples that have a reward. Within a group they come by length, so that neighbours need little padding."""
    rows: list[Row] = []
    for group in groups:
        if rollouts := [samples for samples in group.rollouts() if samples[-1].reward is not None]:
            values = advantages([samples[-1].reward or 0.0 for samples in rollouts])
            if len(values) != len(rollouts):
                raise InputError(f"{len(values)} advantages were returned for {len(rollouts)} rewards")
            prompt = tuple(group.prompt_tokens.tolist())
            made = (_rows_of_rollout(group, prompt, *pair) for pair in zip(rollouts, values, strict=True))
            rows += sorted(chain.from_iterable(made), key=lambda row: (row.prompt, row.length))
    return rows


def _rows_of_rollout(group: Group, prompt: tuple[int, ...], samples: list[Sample], advantage: float) -> list[Row]:
    rows = [
        Row(prompt if it.own_prompt is None else tuple(it.own_prompt.tolist()), it, float(advantage), group)
        for it in samples
    ]
    trained = sum(row.trained for row in rows)
    return [row._replace(weight=row.trained / trained if trained else 1 / len(rows)) for row in rows]


def totals(rows: Sequence[Row]) -> Totals:
    trained, weights = [row.trained for row in rows], [row.weight for row in rows]
    reward = fmean([row.sample.reward or 0.0 for row in rows], weights) if rows else 0.0
    return Totals(sum(trained), round(sum(compress(weights, trained))), reward)


def runs(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """`count` shares of about equal tokens, in which a prompt's samples stay together."""
    shares: list[list[Row]] = [[] for _ in range(count)]
    ends = list(accumulate(row.length for row in rows))
    for row, end in zip(rows, ends, strict=True):
        shares[(2 * end - row.length) * count // (2 * ends[-1])].append(row)
    return shares


def dealt(rows: Sequence[Row], count: int) -> list[list[Row]]:
    """`count` shares of nearly equal tokens: each row, from the longest down, goes to the lightest share."""
    shares: list[list[Row]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for row in sorted(rows, key=lambda row: -row.length):
        load, index = loads[0]
        shares[index].append(row)
        heapq.heapreplace(loads, (load + row.length, index))
    return shares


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


def packed_batches(batch: Sequence[Row], budget: int) -> list[list[Row]]:
    """Each row goes into the first micro-batch that has room for it, with no padding. A longer row goes alone."""
    batches: list[list[Row]] = []
    loads: list[int] = []
    for row in batch:
        room = budget - row.length
        index = next((index for index, load in enumerate(loads) if load <= room), len(loads))
        if index == len(loads):
            batches.append([])
            loads.append(0)
        batches[index].append(row)
        loads[index] += row.length
    return batches


def in_step(shares: Sequence[list[list[Row]]], rank: int) -> list[list[Row]]:
    """A rank's micro-batches, split or filled out to as many as the rank that has the most."""
    own = list(shares[rank])
    for _ in range(max(map(len, shares)) - len(own)):
        index = max(range(len(own)), key=lambda index: len(own[index]), default=None)
        if index is not None and (half := len(own[index]) // 2):
            own[index : index + 1] = own[index][:half], own[index][half:]
        else:
            own.append([FILLER])
    return own

"""Scores stored samples with another reward. Stopped at any point, it goes on from the last scores that it saved."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import polars as pl
import xxhash
from msgspec.structs import replace

from rollbook.consumers.rewards.pool import reward_pool
from rollbook.pipeline import scores
from rollbook.pipeline.moment import Moment
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.samples import from_arrow

SAVE_SECONDS = 5.0
_WINDOW = 64  # groups in flight, at the least


async def rescore(
    now: Moment,
    name: str,
    reward: RewardConfig,
    max_new_tokens: int,
    said: Callable[[int], None],
    sandbox: SandboxConfig,
    hidden: list[Path],
) -> None:
    """`said` hears how many groups have their scores, each time that more are saved."""
    async with reward_pool(reward, max_new_tokens=max_new_tokens, sandbox=sandbox, hidden=hidden) as pool:
        _begin(now, name, reward)
        first = end = max((part.end for part in scores.parts(now.store, name)), default=0)
        rows: list[tuple[object, ...]] = []
        saved_at, window = time.monotonic(), max(_WINDOW, 4 * reward.processes)

        def save() -> None:
            nonlocal first, saved_at
            if rows:
                scores.add(now.store, name, first, end, pl.DataFrame(rows, scores.SCHEMA, orient="row"))
                said(end)
            rows.clear()
            first, saved_at = end, time.monotonic()

        try:
            for sequences, stored in now.groups(first):
                for start in range(0, len(stored), window):
                    groups = await asyncio.gather(*map(pool.rescore, from_arrow(stored.slice(start, window))))
                    for sequence, group in zip(sequences[start:], groups, strict=False):
                        rows += [
                            (sequence, group.task, it.index, it.reward, it.error, it.details) for it in group.samples
                        ]
                        end = sequence + 1
                    if time.monotonic() - saved_at >= SAVE_SECONDS:
                        save()
        finally:
            save()


def _begin(now: Moment, name: str, reward: RewardConfig) -> None:
    """Scores of two rewards, or of two states of one reward's code, must not be mixed under one name."""
    made = scores.Recipe(scores.FORMAT, reward, _code_hash(reward))
    with suppress(FileExistsError):
        scores.begin(now.store, name, made)
    found = scores.recipe(now.store, name)
    unimportant = {"folder": None, "processes": 1, "timeout_seconds": 1.0}
    if (replace(found.reward, **unimportant), found.code) != (replace(reward, **unimportant), made.code):
        raise InputError(f"the scores {name} come from another reward, or from its earlier code; choose another --name")


def _code_hash(reward: RewardConfig) -> str:
    hash = xxhash.xxh3_128()
    for place in re.findall(r"[^\s,'\"=*+()\[\]]+(?=:\w)", repr(replace(reward, folder=None))):
        path = Path(reward.folder or ".", place if place.endswith(".py") else f"{place.replace('.', '/')}.py")
        hash.update(path.read_bytes() if path.is_file() else b"")
    return hash.hexdigest()

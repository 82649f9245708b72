"""Scores a JSONL file of answers, in order, holding only a window of it."""

import asyncio
import codecs
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from rollbook.consumers.rewards.pool import RewardPool
from rollbook.consumers.rewards.waiting import Watch
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.samples import Group, Sample

MAX_ROW_BYTES = 16 << 20
_WINDOW = 256  # rows
_WINDOW_BYTES = 64 << 20


class Keys(NamedTuple):
    response: str
    label: str


class Graded(NamedTuple):
    reward: float | None
    error: str | None
    details: str = "{}"
    readable: bool = True


async def grade(file: IO[bytes], keys: Keys, pool: RewardPool, watch: Watch) -> AsyncGenerator[Graded, None]:
    """A result for each line that is not blank."""

    async def one(number: int, line: bytes) -> Graded:
        try:
            group = _group(line, keys, pool.needs_label)
        except InputError as error:
            return Graded(None, f"line {number}: {error}", readable=False)
        [sample] = (await pool.rescore(group, watch)).samples
        return Graded(sample.reward, sample.error, sample.details)

    window: deque[tuple[asyncio.Task[Graded], int]] = deque()
    held = 0
    try:
        for number, line in enumerate(_lines(file), 1):
            if line.strip():
                window.append((asyncio.create_task(one(number, line)), len(line)))
                held += len(line)
            while len(window) >= _WINDOW or held > _WINDOW_BYTES:
                task, size = window.popleft()
                held -= size
                yield await task
        while window:
            yield await window.popleft()[0]
    finally:
        for task, _ in window:
            task.cancel()
        await asyncio.gather(*(task for task, _ in window), return_exceptions=True)


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """Of a line that is too long, only enough to show that it is."""
    while line := file.readline(MAX_ROW_BYTES + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(MAX_ROW_BYTES)


def _group(line: bytes, keys: Keys, needs_label: bool) -> Group:
    if len(line) > MAX_ROW_BYTES:
        raise InputError(f"it is larger than {MAX_ROW_BYTES >> 20} MiB")
    try:
        row = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not a JSON object in UTF-8: {describe(error)}") from None
    response, label = _at(row, keys.response), _at(row, keys.label)
    if not isinstance(response, str):
        raise InputError(f"it has no text in {keys.response}; set --response-key to one of {list(row)!r:.200}")
    if label is None and needs_label:
        raise InputError(f"it has no {keys.label}; set --label-key to one of {list(row)!r:.200}")
    try:
        tokens = np.array(msgspec.convert(row.get("tokens") or [], list[int]), np.int32)
    except (msgspec.ValidationError, OverflowError):
        raise InputError("its tokens are not a list of token ids") from None
    sample = Sample(0, 0, tokens, np.zeros(len(tokens), np.float32), [], [], "stop", text=response)
    others = {name: value for name, value in row.items() if name not in (keys.response, "label", "prompt", "tokens")}
    prompt, label, metadata = (msgspec.json.encode(it).decode() for it in (row.get("prompt"), label, others))
    return Group("", np.zeros(0, np.int32), [sample], prompt, label, metadata)


def _at(row: Any, key: str) -> Any:
    for name in [key] if key in row else key.split("."):
        row = row.get(name) if isinstance(row, dict) else None
    return row

"""Mixes sources by weight. The next prompt comes from the one furthest behind its share, so no chance is involved."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct

from rollbook.producers.intake import Intake
from rollbook.producers.sources import Place, PromptSource
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Prompt


class _Cursor(Struct):
    format: Literal[1]
    places: list[Place]
    taken: list[int]  # usable prompts of each source


def mix(
    sources: Sequence[PromptSource], intake: Intake, cursor: str, seed: int | None, epochs: int | None
) -> Iterator[tuple[Prompt, str]]:
    """Each prompt after the cursor, with the cursor after it. It ends when every source has had its epochs."""
    numbers = range(len(sources))
    at = (
        msgspec.json.decode(cursor, type=_Cursor)
        if cursor
        else _Cursor(1, [Place() for _ in numbers], [0] * len(numbers))
    )
    streams = [_prompts(source, intake, place, seed) for source, place in zip(sources, at.places, strict=True)]
    coming = [next(stream) for stream in streams]
    while epochs is None or any(place.epoch < epochs for _, place in coming):
        number = min(numbers, key=lambda it: (at.taken[it] + 0.5) / sources[it].weight)
        prompt, at.places[number] = coming[number]
        at.taken[number] += not prompt.refused
        yield prompt, msgspec.json.encode(at).decode()
        coming[number] = next(streams[number])


def _prompts(source: PromptSource, intake: Intake, start: Place, seed: int | None) -> Iterator[tuple[Prompt, Place]]:
    for epoch in count(start.epoch):
        begin, usable, reason = start if epoch == start.epoch else Place(epoch), False, None
        for row, place in source.epoch(begin, seed):
            prompt = intake.prompt(row)
            usable, reason = usable or not prompt.refused, prompt.refused
            if not prompt.refused or epoch == 0:  # a bad row is accounted for once
                yield prompt, place
        if not usable and not begin.row:
            raise InputError(f"no row of {source.name} can be used. {reason or 'It is empty'}")

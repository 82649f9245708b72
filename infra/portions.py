"""Cuts a sequence into portions of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def portions(
    items: Sequence[T], size: Callable[[T], int], limit: int, *, most: int | None = None, start: int = 0
) -> Iterator[slice]:
    """From `start` on. Each ends with the item that brings its size to `limit`, or its count to `most`."""
    total = 0
    for end, item in enumerate(items[start:], start + 1):
        total += size(item)
        if total >= limit or end - start == most or end == len(items):
            yield slice(start, end)
            start, total = end, 0

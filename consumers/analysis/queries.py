"""SQL over a run's frames, and what a mistake in a query is reported as."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import polars as pl

from rollbook.schemas.errors import InputError


def sql(frames: Mapping[str, Callable[[], pl.LazyFrame]], query: str) -> pl.LazyFrame:
    """Only the frames that the query names are opened."""
    words = set(re.findall(r"\w+", query.lower()))
    with explained(f"; the tables are {', '.join(frames)}" * words.isdisjoint(frames)):
        found = pl.SQLContext({name: frame() for name, frame in frames.items() if name in words}).execute(query)
        found.collect_schema()
    return found


def where(frame: pl.LazyFrame, condition: str | None) -> pl.LazyFrame:
    with explained():
        frame = frame.filter(pl.sql_expr(condition)) if condition else frame
        frame.collect_schema()
    return frame


@contextmanager
def explained(hint: str = "") -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise InputError(f"the query failed: {' '.join(cause.split())}{hint}") from None

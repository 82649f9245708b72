"""Parquet. A block is a range of rows, so that even one huge row group is read a piece at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.producers import rows
from rollbook.producers.rows import Block, Part, Row, Rows, refuse
from rollbook.schemas.errors import InputError, describe

_BLOCKS_IN_ONE = 8  # each read has the footer to parse and pages to pass over, so a block is larger than one of text
_CELL_BYTES = 16  # what a cell takes in memory, however well it is encoded
_FAILURES = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, OverflowError)


def parts(path: Path, name: str) -> list[Part]:
    try:
        metadata = pq.read_metadata(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"it cannot be read as Parquet: {describe(error)}") from None
    limit, found = _BLOCKS_IN_ONE * rows.BLOCK_BYTES, list[Part]()
    start = end = size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        whole = group.total_byte_size + _CELL_BYTES * group.num_columns * group.num_rows
        first, pieces = end, max(1, min(group.num_rows, round(whole / limit)))
        for piece in range(1, pieces + 1):
            end, size = first + group.num_rows * piece // pieces, size + whole // pieces
            if end > start and (size >= limit // 2 or end == metadata.num_rows):
                found.append(partial(_part, size, path, name, start, end - start))
                start, size = end, 0
    return found


def _part(size: int, path: Path, name: str, start: int, count: int) -> Iterator[Block]:
    yield Block(size, partial(_load, path, name, start, count))


def _load(path: Path, name: str, start: int, count: int) -> Rows:
    try:
        frame = pl.scan_parquet(path, glob=False, hive_partitioning=False).slice(start, count).collect()
    except _FAILURES as error:
        cause = f"its part of the file cannot be read as Parquet: {describe(error)}"
        return rows.numbered(name, range(start + 1, start + count + 1), [cause] * count, refuse)
    plain = all(kind.is_integer() or kind in (pl.String, pl.Boolean) for kind in frame.dtypes)

    def take(some: Sequence[int]) -> list[Row]:
        try:
            reads = [partial(dict if plain else _unpadded, row) for row in frame[list(some)].to_dicts()]
        except _FAILURES:
            reads = [partial(_alone, frame, i) for i in some]
        return [Row(f"{name}:{start + i + 1}", read) for i, read in zip(some, reads, strict=True)]

    return Rows(len(frame), take)


def _alone(frame: pl.DataFrame, index: int) -> dict[str, Any]:
    try:
        return _unpadded(frame.row(index, named=True))
    except _FAILURES as error:
        raise InputError(f"it holds a value that Python cannot: {describe(error)}") from None


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any row has. The padding must not reach a chat template."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value if value == value else None  # pandas writes NaN for a missing value

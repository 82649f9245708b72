"""Parquet. A block is a range of rows, so that even one huge row group is read a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.producers import rows
from rollbook.producers.rows import Block, Part, Row, Rows, parse_text, refuse
from rollbook.schemas.errors import InputError, describe

_BLOCKS_IN_ONE = 32  # each read has the footer to parse and pages to pass over, so a block is a large one
_CELL_BYTES = 16  # what a cell takes in memory, however well it is encoded
_FAILURES = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, OverflowError)


def parts(path: Path, name: str) -> list[Part]:
    try:
        metadata, schema = pq.read_metadata(path), pq.read_schema(path)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"it cannot be read as Parquet: {describe(error)}") from None
    typed = {field.name: field.type for field in schema if "arrow.json" in str(field.type)}
    limit, found = _BLOCKS_IN_ONE * rows.BLOCK_BYTES, list[Part]()
    start = end = size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        whole = group.total_byte_size + _CELL_BYTES * group.num_columns * group.num_rows
        first, pieces = end, max(1, min(group.num_rows, round(whole / limit)))
        for piece in range(1, pieces + 1):
            end, size = first + group.num_rows * piece // pieces, size + whole // pieces
            if end > start and (size >= limit // 2 or end == metadata.num_rows):
                found.append(partial(_part, size, partial(_load, path, name, typed, start, end - start)))
                start, size = end, 0
    return found


def _part(size: int, load: Callable[[], Rows]) -> Iterator[Block]:
    yield Block(size, load)


def _load(path: Path, name: str, typed: dict[str, pa.DataType], start: int, count: int) -> Rows:
    try:
        frame = pl.scan_parquet(path, glob=False, hive_partitioning=False).slice(start, count).collect()
    except _FAILURES as error:
        cause = f"its part of the file cannot be read as Parquet: {describe(error)}"
        return rows.numbered(name, range(start + 1, start + count + 1), [cause] * count, refuse)
    if pl.Float32 in frame.dtypes:  # so that 1.1 does not become 1.100000023841858
        frame = frame.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
    plain = not typed and all(kind.is_integer() or kind in (pl.String, pl.Boolean) for kind in frame.dtypes)
    convert = dict if plain else partial(_row, typed)

    def take(some: Sequence[int]) -> list[Row]:
        try:
            reads = [partial(convert, row) for row in frame[list(some)].to_dicts()]
        except _FAILURES:
            reads = [partial(_alone, typed, frame, i) for i in some]
        return [Row(f"{name}:{start + i + 1}", read) for i, read in zip(some, reads, strict=True)]

    return Rows(len(frame), take)


def _alone(typed: dict[str, pa.DataType], frame: pl.DataFrame, index: int) -> dict[str, Any]:
    try:
        return _row(typed, frame.row(index, named=True))
    except _FAILURES as error:
        raise InputError(f"it holds a value that Python cannot: {describe(error)}") from None


def _row(typed: dict[str, pa.DataType], row: dict[str, Any]) -> dict[str, Any]:
    row = {key: _without_nulls(value) for key, value in row.items()}
    return row | {key: _decoded(row[key], kind, key) for key, kind in typed.items()}


def _decoded(value: Any, kind: pa.DataType, column: str) -> Any:
    """With the text of Parquet's own JSON type parsed, at any depth."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return parse_text(value, column)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _decoded(item, kind.field(key).type, column) for key, item in value.items()}
    return [_decoded(item, kind.value_type, column) for item in value] if isinstance(value, list) else value


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any row has. The padding must not reach a chat template."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value if value == value else None  # pandas writes NaN for a missing value

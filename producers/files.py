"""Rows of a JSONL or Parquet file, in a seeded order, with no more than one window of the file in memory.

The file is cut into blocks. An epoch shuffles the blocks, reads them a window at a time, and shuffles each window.
"""

import codecs
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BufferedReader
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rollbook.schemas.errors import InputError, describe

BLOCK_BYTES = 1 << 20
WINDOW_BYTES = 64 << 20
MAX_LINE_BYTES = 16 << 20


class Row(NamedTuple):
    origin: str
    read: Callable[[], Any]  # parsing waits until the row's turn, and raises `InputError`


class Place(NamedTuple):
    """Where to go on from."""

    epoch: int = 0
    window: int = 0
    row: int = 0


class _Block(NamedTuple):
    size: int
    rows: Callable[[], list[Row]]


def fingerprint(path: Path) -> str:
    with _open(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _open(path: Path) -> BufferedReader:
    if not path.is_file():
        raise InputError(f"there is no prompt file {path}; give one as prompts.path")
    return path.open("rb")


class PromptFile:
    def __init__(self, path: Path) -> None:
        with _open(path) as file:
            parquet = file.read(4) == b"PAR1"
        self._blocks = list(_parquet_blocks(path) if parquet else _jsonl_blocks(path))

    def in_order(self) -> Iterator[Row]:
        for block in self._blocks:
            yield from block.rows()

    def rows(self, start: Place, *, seed: int | None, epochs: int | None) -> Iterator[tuple[Row, Place]]:
        """Each row from `start` on, with the place after it. Without a seed they come in the file's order."""
        for epoch in count(start.epoch) if epochs is None else range(start.epoch, epochs):
            for number, window in enumerate(_windows(_shuffled(self._blocks, seed, epoch))):
                if (epoch, number) >= start[:2]:
                    rows = _shuffled([row for block in window for row in block.rows()], seed, epoch, number + 1)
                    for index in range(start.row if (epoch, number) == start[:2] else 0, len(rows)):
                        yield rows[index], Place(epoch, number, index + 1)


def _shuffled(items: Sequence[Any], seed: int | None, *salt: int) -> Sequence[Any]:
    if seed is None:
        return items
    # NumPy promises that RandomState's stream never changes, and a stored cursor depends on that.
    return [items[index] for index in np.random.RandomState([seed, *salt]).permutation(len(items)).tolist()]


def _windows(blocks: Sequence[_Block]) -> Iterator[list[_Block]]:
    window: list[_Block] = []
    size = 0
    for block in blocks:
        window.append(block)
        size += block.size
        if size >= WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _jsonl_blocks(path: Path) -> Iterator[_Block]:
    offset, line = 0, 1
    with path.open("rb") as file:
        while data := file.read(BLOCK_BYTES) + (rest := file.readline(MAX_LINE_BYTES)):
            first, line = line, line + len(data.splitlines())
            if len(rest) == MAX_LINE_BYTES:
                raise InputError(f"{path.name}:{line - 1} is longer than {MAX_LINE_BYTES >> 20} MiB")
            yield _Block(len(data), partial(_jsonl_rows, path, offset, len(data), first))
            offset += len(data)


def _jsonl_rows(path: Path, offset: int, size: int, first: int) -> list[Row]:
    with path.open("rb") as file:
        file.seek(offset)
        lines = (line.removeprefix(codecs.BOM_UTF8) for line in file.read(size).splitlines())
    name = path.name
    return [
        Row(f"{name}:{number}", partial(parse_line, line)) for number, line in enumerate(lines, first) if line.strip()
    ]


def parse_line(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line.decode())
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is not a whole JSON value on one line, as JSONL needs ({error})") from None


def _parquet_blocks(path: Path) -> Iterator[_Block]:
    try:
        metadata = pq.read_metadata(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {describe(error)}") from None
    first = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        yield _Block(group.total_byte_size, partial(_parquet_rows, path, metadata, index, first))
        first += group.num_rows


def _parquet_rows(path: Path, metadata: pq.FileMetaData, index: int, first: int) -> list[Row]:
    try:
        with pq.ParquetFile(path, metadata=metadata) as file:
            table = file.read_row_group(index)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read from row {first} on: {describe(error)}") from None
    name = path.name
    return [Row(f"{name}:{first + row}", partial(_convert, table, row)) for row in range(len(table))]


def _convert(table: pa.Table, row: int) -> Any:
    return _without_nulls(table.slice(row, 1).to_pylist()[0])


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any row has. The padding must not reach a chat template."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

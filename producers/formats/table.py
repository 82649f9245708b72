"""CSV and TSV. Every cell is text, as it was typed. The header is the row that names the prompt's column.

Python's strict reader says what a file means. Arrow's, which is quicker and forgives too much, gets only the blocks
in which every quote is in its place.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import StringIO, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rollbook.producers import rows
from rollbook.producers.fields import LABEL_KEYS, fold
from rollbook.producers.formats import streams
from rollbook.producers.rows import Block, Row, Rows, numbered, parse_text
from rollbook.schemas.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_LINES = 30  # within which the header must come
_BLOCKS_IN_ONE = 4  # Arrow's reader costs a millisecond a call
_HEADER_CHARACTERS = 1 << 16
_QUOTE, _NEWLINE = b'"\n'
_OBJECT_COLUMNS = ("metadata", "extra_info", "reward_model", "reward_spec", "responses_create_params")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']\s*:""")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    spaced: bool  # whether a space follows each delimiter
    titles: int  # lines above it that are not blank


def find_header(path: Path, prompt_keys: Sequence[str], usual: str) -> Header:
    """The first row near the top to name a prompt's column, and best a label's too. One cell alone may be a title."""
    with _opened(path) as file:
        top = [line[:_HEADER_CHARACTERS] for line in islice(_lines(file), _HEADER_LINES)]
    wanted = {fold(name) for key in prompt_keys for name in (key, key.partition(".")[0])}
    found = []
    for number, line in enumerate(top, 1):
        for delimiter in usual + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = {fold(cell) for cell in cells} - {""}
            rank = (bool(names & wanted), bool(names & set(LABEL_KEYS)), len(names) > 1, -number, len(cells))
            titles = sum(bool(above.strip(f'{delimiter}" \t\n')) for above in top[: number - 1])
            found.append((rank, Header(number, delimiter, cells, f"{delimiter} " in line, titles)))
    header = max(found, key=lambda it: it[0])[1]
    if _UNDECODED.search("".join(header.cells)):
        raise InputError(rows.NOT_UTF8)
    for name, count in Counter(map(fold, header.cells)).items():
        if name and count > 1:
            raise InputError(f"line {header.line} has {count} columns named {name!r:.60}; give each its own name")
    return header


def blocks(path: Path, name: str, header: Header) -> Iterator[Block]:
    """Each ends where a record does."""
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    least = max((number for number, cell in enumerate(header.cells, 1) if cell.strip()), default=0)
    table, first = _Table(name, header, partial(_row, header, names, least)), header.line + 1
    with _opened(path) as file:
        lines = _lines(file)
        list(islice(lines, header.line))
        while text := file.read(_BLOCKS_IN_ONE * rows.BLOCK_BYTES):
            data = _encoded(text + next(lines, ""))
            quotes = _positions(data, _QUOTE)
            if len(quotes) % 2:
                data += _encoded(_up_to_closing_quote(lines))
                quotes = _positions(data, _QUOTE)
            if not header.spaced and len(data) <= rows.MAX_ROW_BYTES and _in_place(data, quotes, header.delimiter):
                ends = _positions(data, _NEWLINE)
                yield Block(len(data), partial(table.quickly, data, first, ends, quotes))
                first += len(ends)
            else:
                found, after = table.strictly(data, first, lines)
                yield Block(len(data), partial(Rows._make, found))
                first = after


class _Table(NamedTuple):
    name: str
    header: Header
    convert: Callable[[Sequence[str] | str], dict[str, Any]]

    def quickly(self, data: bytes, first: int, ends: np.ndarray, quotes: np.ndarray) -> Rows:
        names = [str(number) for number in range(len(self.header.cells))]
        inside = np.searchsorted(quotes, ends[ends < len(data) - 1]) % 2
        numbers = first + np.flatnonzero(np.concatenate([[True], inside == 0]))
        with suppress(pa.ArrowInvalid):
            cells = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=self.header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            blank = pc.or_(pc.equal(cells[0], ""), pc.utf8_is_space(cells[0]))
            if len(cells) == len(numbers) and not pc.any(blank).as_py():

                def take(some: Sequence[int]) -> list[Row]:
                    records = zip(*(column.to_pylist() for column in cells.take(list(some)).columns), strict=True)
                    lines = numbers[list(some)].tolist()
                    return [
                        Row(f"{self.name}:{line}", partial(self.convert, record))
                        for line, record in zip(lines, records, strict=True)
                    ]

                return Rows(len(cells), take)
        return self.strictly(data, first, ())[0]

    def strictly(self, data: bytes, first: int, more: Iterable[str]) -> tuple[Rows, int]:
        """The records that begin in `data`, the last of which may go on in `more`, and the line after them."""
        lines, header = list(StringIO(data.decode(errors="surrogateescape"))), self.header
        reader = csv.reader(chain(lines, more), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
        records: dict[int, Sequence[str] | str] = {}  # by first line: its cells, or else what is wrong with it
        while (number := first + reader.line_num) < first + len(lines):
            try:
                text = "".join(cells := next(reader))
            except csv.Error as error:
                last = first + reader.line_num - 1
                span = f"lines {number} to {last} cannot be read: " if last > number else ""
                cause = f'a quote is out of place ({error}); quote the whole cell, and write each " in it twice'
                records[number] = span + (rows.TOO_LARGE if "field limit" in str(error) else cause)
                continue
            if len(text) > rows.MAX_ROW_BYTES:
                records[number] = rows.TOO_LARGE
            elif not text.isascii() and _UNDECODED.search(text):
                records[number] = rows.NOT_UTF8
            elif text.strip():
                records[number] = cells
        return numbered(self.name, list(records), list(records.values()), self.convert), number


@contextmanager
def _opened(path: Path) -> Iterator[TextIOWrapper]:
    """Bytes that are not UTF-8 cost only their own row, which is refused in its turn."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_BYTES))
    with streams.opened(path) as file:
        yield TextIOWrapper(file, "utf-8-sig", "surrogateescape")


def _lines(file: TextIOWrapper) -> Iterator[str]:
    """No more of a line is kept than shows that it is too long."""
    while line := file.readline(2 * rows.MAX_ROW_BYTES):
        rest = line
        while rest and rest[-1] != "\n":
            rest = file.readline(rows.BLOCK_BYTES)
        yield line if len(line) < 2 * rows.MAX_ROW_BYTES else "x" * (rows.MAX_ROW_BYTES + 1) + "\n"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _positions(data: bytes, byte: int) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == byte)


def _up_to_closing_quote(lines: Iterator[str]) -> str:
    """It may be a stray quote that is never closed, so the search is short."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        size += len(line)
        if line.count('"') % 2 or size > rows.BLOCK_BYTES:
            break
    return "".join(taken)


def _in_place(data: bytes, quotes: np.ndarray, delimiter: str) -> bool:
    """Whether each quote begins a cell, ends one, or is doubled inside one."""
    opening, closing = quotes[::2], quotes[1::2]
    beside = np.concatenate([opening[opening > 0] - 1, closing[closing < len(data) - 1] + 1])
    neighbours = np.frombuffer(data, np.uint8)[beside].tobytes()
    return len(opening) == len(closing) and not neighbours.translate(None, f'{delimiter}"\n'.encode())


def _row(header: Header, names: list[str], least: int, cells: Sequence[str] | str) -> dict[str, Any]:
    if isinstance(cells, str):
        raise InputError(cells)
    if len(cells) < least or "".join(cells[least:]).strip():
        raise InputError(
            f"it has {len(cells)} cells and the header names {least}; "
            f"put quotes around a cell that holds {header.delimiter!r} or a line break"
        )
    if cells[least - 1].strip() == names[least - 1] and list(cells[1:]) == header.cells[1:]:
        raise InputError("it repeats the header")
    return {name: _cell(name, cell) for name, cell in zip(names[:least], cells, strict=False)}


def _cell(name: str, cell: str) -> Any:
    if ("[" in cell[:8] and _MESSAGES.match(cell)) or (cell.startswith("{") and fold(name) in _OBJECT_COLUMNS):
        return parse_text(cell, name)
    return cell or None

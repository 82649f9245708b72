"""JSONL. A plain file is entered at any byte, so nothing is read before it is needed."""

import codecs
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from rollbook.producers import rows
from rollbook.producers.formats import streams
from rollbook.producers.rows import Block, Part, Row, Rows, numbered, parse_line
from rollbook.schemas.errors import InputError

_MAX_COLUMNS = 256


class Lines:
    """A block holds the lines that begin in its range of bytes."""

    def __init__(self, path: Path, name: str, by_offset: bool) -> None:
        self._path, self._name, self._by_offset = path, name, by_offset
        self._size, self._step = path.stat().st_size, rows.BLOCK_BYTES
        self._ends = [0]  # how many line ends precede each block, as far as they have been counted
        self._counting = threading.Lock()

    def parts(self) -> list[Part]:
        return [partial(self._part, start) for start in range(0, self._size, self._step)]

    def _part(self, start: int) -> Iterator[Block]:
        yield Block(min(self._step, self._size - start), partial(self._load, start), serial=True)

    def _load(self, start: int) -> Rows:
        with self._path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline(self._step + 1)
            begin = file.tell()
            data = file.read(max(0, start + self._step - begin))
            if data and not data.endswith(b"\n"):
                data += file.readline(rows.MAX_ROW_BYTES + 8)
        ends = _line_ends(data)
        lines, values, convert = _parse(data, ends)
        if not self._by_offset:
            return numbered(self._name, _shifted(lines, self._line_at(begin)), values, convert)

        offsets, prefix, place = np.concatenate([[0], ends + 1]) + begin, f"{self._name}@", self._place

        def take(some: Sequence[int]) -> list[Row]:
            return [Row(f"{prefix}{offsets.item(lines[i])}", partial(convert, values[i]), place) for i in some]

        return Rows(len(values), take)

    def _place(self, origin: str) -> str:
        return f"{self._name}:{self._line_at(int(origin.rpartition('@')[2]))}"

    def _line_at(self, offset: int) -> int:
        block, within = divmod(offset, self._step)
        with self._counting, self._path.open("rb") as file:
            file.seek(min(block, len(self._ends) - 1) * self._step)
            while len(self._ends) <= block:
                found = np.count_nonzero(np.frombuffer(file.read(self._step), np.uint8) == ord("\n"))
                self._ends.append(self._ends[-1] + int(found))
            return self._ends[block] + file.read(within).count(b"\n") + 1


def stream(path: Path, name: str, newline: bytes) -> Iterator[Block]:
    """From the beginning, for a file that is compressed or whose lines end with a lone CR."""
    first, rest = 1, bytearray()
    with streams.opened(path) as file:
        while more := file.read(rows.BLOCK_BYTES).replace(newline, b"\n"):
            cut = more.rfind(b"\n") + 1
            if cut:
                yield _block(name, first, b"".join((rest, more[:cut])))
                first, rest = first + more.count(b"\n"), bytearray(more[cut:])
            elif len(rest) <= rows.MAX_ROW_BYTES + 8:  # no more of a line is kept than shows that it is too long
                rest += more
    if rest:
        yield _block(name, first, bytes(rest))


def _block(name: str, first: int, data: bytes) -> Block:
    def load() -> Rows:
        lines, values, convert = _parse(data, _line_ends(data))
        return numbered(name, _shifted(lines, first), values, convert)

    return Block(len(data), load, serial=True)


def _shifted(lines: Sequence[int], first: int) -> Sequence[int]:
    return range(first, first + len(lines)) if isinstance(lines, range) else [first + line for line in lines]


def _line_ends(data: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def _parse(data: bytes, ends: np.ndarray) -> tuple[Sequence[int], list[Any], Callable[[Any], Any]]:
    """The rows' lines, counted from 0, their values, and what makes a row of a value.

    Where each line is an object with the same fields, one call parses them all. Otherwise each has its own turn.
    """
    if len(ends) > 1 and len(data) <= rows.MAX_ROW_BYTES:
        try:
            first = parse_line(data[: ends[0]])
            if isinstance(first, dict) and len(first) <= _MAX_COLUMNS:
                decoder, convert = _decoder(tuple(first))
                records = decoder.decode_lines(data)
                if len(records) == len(ends) + (not data.endswith(b"\n")) and np.diff(ends).min() > len("\r\n"):
                    return range(len(records)), records, convert
        except (InputError, msgspec.DecodeError, ValueError, RecursionError):
            pass
    lines = [line.removeprefix(codecs.BOM_UTF8) for line in data.split(b"\n")]
    filled = [number for number, line in enumerate(lines) if line.strip() or len(line) > rows.MAX_ROW_BYTES]
    return filled, [lines[number] for number in filled], parse_line


@lru_cache(64)
def _decoder(keys: tuple[str, ...]) -> tuple[msgspec.json.Decoder[Any], Callable[[Any], dict[str, Any]]]:
    """A struct is made in half the time that a dict is, and takes a third of its memory."""
    names = {f"field{number}": key for number, key in enumerate(keys)}
    record = msgspec.defstruct("Record", list(names), rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(record), lambda value: dict(zip(keys, astuple(value)))  # noqa: B905  # it is slower

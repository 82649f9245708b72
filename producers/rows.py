"""What every file format is read into, and the limits on a row."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec import Struct

from rollbook.schemas.errors import InputError

MAX_ROW_BYTES = 16 << 20
MAX_DEPTH = 64
BLOCK_BYTES = 256 << 10
TOO_LARGE = f"it is larger than {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"


class Row(Struct, frozen=True):
    origin: str
    read: Callable[[], Any]  # raises `InputError` for a bad row
    line: Callable[[str], str] | None = None  # finds the line of a row whose origin is a byte offset, which takes time

    def place(self) -> str:
        """Where a person should look for it."""
        return self.line(self.origin) if self.line else self.origin


class Rows(NamedTuple):
    """Rows that lie together in a file, in the compact form that its reader made."""

    total: int
    take: Callable[[Sequence[int]], list[Row]]


class Block(NamedTuple):
    size: int  # about the bytes that it holds
    load: Callable[[], Rows]
    serial: bool = False  # loading holds the interpreter's lock, so a second thread would only slow it


Part = Callable[[], Iterator[Block]]  # blocks that can only be reached one after another


def numbered(name: str, numbers: Sequence[int], values: Sequence[Any], convert: Callable[[Any], Any]) -> Rows:
    return Rows(len(values), lambda some: [Row(f"{name}:{numbers[i]}", partial(convert, values[i])) for i in some])


def refuse(cause: str) -> NoReturn:
    raise InputError(cause)


def bad_block(origin: str, cause: str) -> Block:
    """One bad row that stands for what could not be read, so that it is accounted for."""
    return Block(1, lambda: Rows(1, lambda some: [Row(origin, partial(refuse, cause)) for _ in some]))


def parse_line(line: bytes) -> Any:
    if len(line) > MAX_ROW_BYTES:
        raise InputError(TOO_LARGE)
    try:
        return msgspec.json.decode(line.decode())
    except UnicodeDecodeError:
        raise InputError(NOT_UTF8) from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        cure = "; write null for NaN" if b": NaN" in line or b":NaN" in line else ""
        raise InputError(f"it is not a whole JSON value on one line, as JSONL needs ({error}){cure}") from None


def parse_text(text: str, what: str) -> Any:
    """A field that holds JSON as text."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"its {what} is text that is not valid JSON ({error})") from None

"""A JSON document: a list of rows, an object around one such list, or a single row."""

import codecs
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Raw

from rollbook.producers import rows
from rollbook.producers.fields import fold
from rollbook.producers.formats import streams
from rollbook.producers.rows import Block, numbered, parse_line
from rollbook.schemas.errors import InputError

MAX_BYTES = 256 << 20
_BLOCK_ROWS = 256


def blocks(path: Path, name: str, prompt_keys: Sequence[str]) -> Iterator[Block]:
    with streams.opened(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"a JSON document is read whole, and this is over {MAX_BYTES >> 20} MiB; save it as JSONL")
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        items = _items(data, prompt_keys)
    except RecursionError:
        raise InputError(rows.TOO_DEEP) from None
    except UnicodeDecodeError:
        raise InputError(rows.NOT_UTF8) from None
    except msgspec.DecodeError as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        line = data.count(b"\n", 0, int(byte[1]) if byte else len(data)) + 1
        raise InputError(f"it is not a valid JSON list or object: line {line}: {error}") from None
    for start in range(0, len(items), _BLOCK_ROWS):
        some = items[start : start + _BLOCK_ROWS]
        numbers = range(start + 1, start + len(some) + 1)
        yield Block(sum(map(len, some)), partial(numbered, name, numbers, some, lambda raw: parse_line(bytes(raw))))


def _items(data: bytes, prompt_keys: Sequence[str]) -> list[Raw]:
    top: list[Raw] | dict[str, Raw] = msgspec.json.decode(data, type=list[Raw] | dict[str, Raw])
    if isinstance(top, list):
        return top
    lists = [key for key, raw in top.items() if memoryview(raw)[0] == ord("[")]
    if not lists or {fold(key.partition(".")[0]) for key in prompt_keys} & set(map(fold, top)):
        return [Raw(data)]
    if len(lists) > 1:
        raise InputError(f"any of {lists!r:.200} could be its list of rows; save one list, with an object for each row")
    return msgspec.json.decode(top[lists[0]], type=list[Raw])

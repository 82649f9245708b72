"""Follows a JSONL file that grows, or a folder or glob into which prompt files keep coming. Each row is taken once.

Each file is a source. Its cursor holds a hash of bytes already taken, so a file that was rewritten is noticed.
"""

import asyncio
import codecs
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import msgspec
import xxhash

from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.producers.files import PromptFile, fingerprint
from rollbook.producers.intake import Intake
from rollbook.producers.paths import listing
from rollbook.producers.producer import FOLLOWED_PREFIX, hand_in
from rollbook.producers.rows import MAX_ROW_BYTES, Row, parse_line
from rollbook.schemas.errors import InputError, describe

POLL_SECONDS = 0.5
SETTLE_SECONDS = 2.0  # a file that can only be read whole is left alone until it has been still for this long
_GROWING = (".jsonl", ".ndjson", "")
_READ_BYTES, _MARK_BYTES, _ROWS = 1 << 18, 4096, 1000


class _Place(NamedTuple):
    offset: int = 0  # in bytes or, for a file that is read whole, in rows
    line: int = 1
    mark: str = ""


async def follow(
    queue: Queue, path: Path, intake: Intake, reporter: Reporter, prompt_key: str | None = None
) -> NoReturn:
    seen: dict[str, tuple[int, int]] = {}  # as each file was when it had been read to its end
    faults: dict[str, str] = {}
    doing = reporter.report.doing
    while True:
        found = await asyncio.to_thread(_stamps, path)
        for name, (file, stamp) in found.items():
            whole = file.suffix.lower() not in _GROWING
            if seen.get(name) != stamp and not (whole and 0 <= time.time() - stamp[1] / 1e9 < SETTLE_SECONDS):
                try:
                    if whole:
                        await _take_whole(queue, name, file, intake, prompt_key)
                    else:
                        await _take_lines(queue, name, file, intake)
                    faults.pop(name, None)
                except (InputError, OSError) as error:
                    faults[name] = describe(error)
                seen[name] = stamp
        seen = {name: stamp for name, stamp in seen.items() if name in found}
        faults = {name: fault for name, fault in faults.items() if name in found}
        reporter.say(doing, next(iter(faults.values()), None if found or path.is_dir() else f"there is no {path} yet"))
        await asyncio.sleep(POLL_SECONDS)


def _stamps(path: Path) -> dict[str, tuple[Path, tuple[int, int]]]:
    """Each file with its size and time, by name."""
    stamps = {}
    for name, file in listing(path).items():
        with suppress(FileNotFoundError):
            stamps[name] = file, ((stat := file.stat()).st_size, stat.st_mtime_ns)
    return stamps


def _source(name: str) -> str:
    return FOLLOWED_PREFIX + name


async def _resume(queue: Queue, name: str) -> tuple[int, _Place]:
    known = await queue.source(_source(name))
    return known.count, msgspec.json.decode(known.cursor, type=_Place) if known.cursor else _Place()


async def _hand_in(queue: Queue, name: str, count: int, rows: list[tuple[Row, _Place]], intake: Intake) -> int:
    prompts = await asyncio.to_thread(
        lambda: [(intake.prompt(row), msgspec.json.encode(at).decode()) for row, at in rows]
    )
    return await hand_in(queue, _source(name), count, prompts)


async def _take_whole(queue: Queue, name: str, path: Path, intake: Intake, prompt_key: str | None) -> None:
    count, place = await _resume(queue, name)
    mark = await asyncio.to_thread(fingerprint, [path])
    if place.mark and mark != place.mark:
        raise _rewritten(name)
    file = await asyncio.to_thread(PromptFile, path, prompt_key, name)
    await asyncio.to_thread(file.check_whole)  # its writer may only have paused
    rows = islice(enumerate(file.in_order(), 1), place.offset, None)
    while some := await asyncio.to_thread(list, islice(rows, _ROWS)):
        placed = [(row, _Place(number, 0, mark)) for number, row in some]
        count = await _hand_in(queue, name, count, placed, intake)


async def _take_lines(queue: Queue, name: str, path: Path, intake: Intake) -> None:
    count, place = await _resume(queue, name)
    with path.open("rb", buffering=0) as file:
        while rows := await asyncio.to_thread(_next_lines, file, name, place):
            count, place = await _hand_in(queue, name, count, rows, intake), rows[-1][1]


def _next_lines(file: IO[bytes], name: str, place: _Place) -> list[tuple[Row, _Place]]:
    """A last line with no end counts only if it is a whole JSON object, which no more bytes could add to."""
    begin = max(0, place.offset - _MARK_BYTES)
    file.seek(begin)
    data = file.read(place.offset - begin)
    if place.offset and _mark(data, len(data)) != place.mark:
        raise _rewritten(name)
    rows: list[tuple[Row, _Place]] = []
    at, number = len(data), place.line
    while not rows and (more := file.read(max(_READ_BYTES, len(data) - at))):
        data += more
        for line in data[at:].splitlines(keepends=True):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if not line.endswith(b"\n") and at + len(line) == len(data) and not _is_object(text):
                break
            origin, at, number = f"{name}:{number}", at + len(line), number + line.endswith(b"\n")
            if text:
                rows.append((Row(origin, partial(parse_line, text)), _Place(begin + at, number, _mark(data, at))))
        if len(data) - at > MAX_ROW_BYTES:
            raise InputError(f"{name}:{number} is longer than {MAX_ROW_BYTES >> 20} MiB")
    return rows


def _mark(data: bytes, end: int) -> str:
    return xxhash.xxh3_64_hexdigest(data[max(0, end - _MARK_BYTES) : end])


def _is_object(text: bytes) -> bool:
    try:
        return isinstance(parse_line(text), dict)
    except InputError:
        return False


def _rewritten(name: str) -> InputError:
    return InputError(f"{name} was rewritten after rows of it were taken; give new rows in a file of another name")

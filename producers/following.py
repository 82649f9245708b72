"""Follows a JSONL file that grows, or a folder into which prompt files keep coming. Each row is taken once.

Each file is a source. Its cursor holds a hash of bytes already taken, so a file that was rewritten is noticed.
"""

import asyncio
import codecs
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import msgspec
import xxhash

from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.producers.files import MAX_LINE_BYTES, PromptFile, Row, fingerprint, parse_line
from rollbook.producers.intake import Intake
from rollbook.producers.producer import hand_in
from rollbook.schemas.errors import InputError, describe

POLL_SECONDS = 0.5
SETTLE_SECONDS = 2.0  # a file that can only be read whole is left alone until it has been still for this long
_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
_READ_BYTES, _MARK_BYTES, _ROWS = 1 << 18, 4096, 1000


class _Place(NamedTuple):
    offset: int = 0  # in bytes or, for a file that is read whole, in rows
    line: int = 1
    mark: str = ""


async def follow(queue: Queue, path: Path, intake: Intake, reporter: Reporter) -> NoReturn:
    seen: dict[Path, tuple[int, int]] = {}  # as each file was when it had been read to its end
    faults: dict[Path, str] = {}
    doing = reporter.report.doing
    while True:
        for file, stamp in await asyncio.to_thread(_stamps, path):
            whole = file.suffix.lower() == ".parquet"
            if seen.get(file) != stamp and not (whole and 0 <= time.time() - stamp[1] / 1e9 < SETTLE_SECONDS):
                try:
                    await (_take_whole if whole else _take_lines)(queue, f"file-{file.name}", file, intake)
                    faults.pop(file, None)
                except (InputError, OSError) as error:
                    faults[file] = describe(error)
                seen[file] = stamp
        faults = {file: fault for file, fault in faults.items() if file.exists()}
        reporter.say(doing, next(iter(faults.values()), None if path.exists() else f"there is no {path} yet"))
        await asyncio.sleep(POLL_SECONDS)


def _stamps(path: Path) -> list[tuple[Path, tuple[int, int]]]:
    """Each file's size and time, by name. Hidden files and those of other kinds are unfinished, or not ours."""
    files = [it for it in sorted(path.glob("[!.]*")) if it.suffix.lower() in _SUFFIXES] if path.is_dir() else [path]
    stamps = []
    for file in files:
        try:
            stamps.append((file, ((stat := file.stat()).st_size, stat.st_mtime_ns)))
        except FileNotFoundError:
            continue
    return stamps


async def _resume(queue: Queue, source: str) -> tuple[int, _Place]:
    known = await queue.source(source)
    return known.count, msgspec.json.decode(known.cursor, type=_Place) if known.cursor else _Place()


async def _hand_in(queue: Queue, source: str, count: int, rows: list[tuple[Row, _Place]], intake: Intake) -> int:
    prompts = await asyncio.to_thread(
        lambda: [(intake.prompt(row), msgspec.json.encode(at).decode()) for row, at in rows]
    )
    return await hand_in(queue, source, count, prompts)


async def _take_whole(queue: Queue, source: str, path: Path, intake: Intake) -> None:
    count, place = await _resume(queue, source)
    mark = await asyncio.to_thread(fingerprint, path)
    if count and mark != place.mark:
        raise _rewritten(path)
    rows = islice(PromptFile(path).in_order(), count, None)
    while some := await asyncio.to_thread(list, islice(rows, _ROWS)):
        placed = [(row, _Place(number, 0, mark)) for number, row in enumerate(some, count + 1)]
        count = await _hand_in(queue, source, count, placed, intake)


async def _take_lines(queue: Queue, source: str, path: Path, intake: Intake) -> None:
    count, place = await _resume(queue, source)
    with path.open("rb", buffering=0) as file:
        while rows := await asyncio.to_thread(_next_lines, file, path, place):
            count, place = await _hand_in(queue, source, count, rows, intake), rows[-1][1]


def _next_lines(file: IO[bytes], path: Path, place: _Place) -> list[tuple[Row, _Place]]:
    """A last line with no end counts only if it is a whole JSON object, which no more bytes could add to."""
    begin = max(0, place.offset - _MARK_BYTES)
    file.seek(begin)
    data = file.read(place.offset - begin)
    if place.offset and _mark(data, len(data)) != place.mark:
        raise _rewritten(path)
    rows: list[tuple[Row, _Place]] = []
    at, number = len(data), place.line
    while not rows and (more := file.read(max(_READ_BYTES, len(data) - at))):
        data += more
        for line in data[at:].splitlines(keepends=True):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if not line.endswith(b"\n") and at + len(line) == len(data) and not _is_object(text):
                break
            origin, at, number = f"{path.name}:{number}", at + len(line), number + line.endswith(b"\n")
            if text:
                rows.append((Row(origin, partial(parse_line, text)), _Place(begin + at, number, _mark(data, at))))
        if len(data) - at > MAX_LINE_BYTES:
            raise InputError(f"{path.name}:{number} is longer than {MAX_LINE_BYTES >> 20} MiB")
    return rows


def _mark(data: bytes, end: int) -> str:
    return xxhash.xxh3_64_hexdigest(data[max(0, end - _MARK_BYTES) : end])


def _is_object(text: bytes) -> bool:
    try:
        return isinstance(parse_line(text), dict)
    except InputError:
        return False


def _rewritten(path: Path) -> InputError:
    return InputError(f"{path} was rewritten after rows of it were taken; give new rows in a file of another name")

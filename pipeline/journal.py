"""Events on a log, with at most one writer whose records count.

A writer begins with a takeover record, whose offset is its epoch. Each of its records carries that epoch and the
next sequence number, and readers skip any other. So a writer that was replaced can append, but to no effect, and
it finds the takeover in the gap before its record and acknowledges nothing. A commit that is too large for one
record takes several, and counts only once the last is there.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash
import zstandard
from msgspec import Struct, msgpack

from rollbook.infra.log import MAX_RECORD_BYTES, Log
from rollbook.schemas.errors import DamagedError, FencedError, check_format
from rollbook.schemas.events import Event
from rollbook.schemas.records import Position

FORMAT = 1
START = Position()
_PART_BYTES = MAX_RECORD_BYTES - 64
_COMPRESS_BYTES = 1024


class _Takeover(Struct, tag="takeover", array_like=True):
    format: int


class _Commit(Struct, tag="commit", array_like=True):
    epoch: int
    sequence: int
    last: bool
    part: bytes


_decode = msgpack.Decoder(_Takeover | _Commit).decode
_decode_events = msgpack.Decoder(list[Event]).decode


class Entry(NamedTuple):
    events: Sequence[Event]  # none for a takeover or a record that does not count
    before: Position
    after: Position
    size: int


def read(log: Log, position: Position = START) -> Iterator[Entry]:
    epoch, sequence = position.epoch, position.sequence
    parts: list[bytes] = []
    for offset, data in log.read(position.offset):
        record = _unseal(log, offset, data)
        body = b""
        if isinstance(record, _Takeover):
            epoch, sequence, parts = offset, 0, []
        elif record.epoch == epoch and record.sequence == sequence:
            sequence += 1
            parts.append(record.part)
            if record.last:
                body, parts = b"".join(parts), []
        elif (record.epoch, record.sequence) > (epoch, sequence):
            raise DamagedError(f"{log.name} lacks a record before offset {offset}")
        if not parts:
            try:
                events = _decode_events(body := _expand(body)) if body else []
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, zstandard.ZstdError) as error:
                raise DamagedError(f"record {offset} of {log.name} cannot be read: {error}") from None
            entry = Entry(events, position, Position(offset + 1, epoch, sequence), len(body))
            yield entry
            position = entry.after


def events(log: Log, position: Position = START) -> Iterator[Event]:
    for entry in read(log, position):
        yield from entry.events


def fold(log: Log, apply: Callable[[Event], None], position: Position = START) -> Position:
    """Apply each event from `position` on, and return the place that was reached."""
    for entry in read(log, position):
        for event in entry.events:
            apply(event)
        position = entry.after
    return position


class Writer:
    """After an exception, do not call it again."""

    def __init__(
        self, log: Log, position: Position, replay: Callable[[Entry], None], approve: Callable[[], None] = lambda: None
    ) -> None:
        """Take the journal over, and `replay` what stands between `position` and the takeover.

        `approve` may refuse what has been replayed by raising, and nothing is written then.
        """
        self._log, self._compressor = log, zstandard.ZstdCompressor(level=1)
        for entry in read(log, position):  # first, so that a journal which cannot be read is not written to
            replay(entry)
            position = entry.after
        approve()
        epoch = log.append(_seal(_Takeover(FORMAT)))
        for entry in read(log, position):
            if entry.after.offset > epoch:
                break
            replay(entry)
        self.position = Position(epoch + 1, epoch, 0)

    def commit(self, events: Sequence[Event]) -> int:
        """Make the events durable, all or none, and return their size."""
        body = msgpack.encode(events)
        data = self._compressor.compress(body) if len(body) > _COMPRESS_BYTES else body
        for start in range(0, len(data), _PART_BYTES):
            at, end = self.position, start + _PART_BYTES
            offset = self._log.append(_seal(_Commit(at.epoch, at.sequence, end >= len(data), data[start:end])))
            if offset != at.offset:
                self.confirm()
            self.position = Position(offset + 1, at.epoch, at.sequence + 1)
        return len(body)

    def confirm(self) -> None:
        """Raise if another writer has taken over."""
        for offset, data in self._log.read(self.position.offset):
            if isinstance(_unseal(self._log, offset, data), _Takeover):
                raise FencedError("another coordinator has taken over this run")


def _expand(data: bytes) -> bytes:
    return zstandard.decompress(data) if data.startswith(zstandard.FRAME_HEADER) else data


def _seal(record: _Takeover | _Commit) -> bytes:
    body = msgpack.encode(record)
    return xxhash.xxh3_64_digest(body) + body


def _unseal(log: Log, offset: int, data: bytes) -> _Takeover | _Commit:
    body = memoryview(data)[8:]
    if xxhash.xxh3_64_digest(body) != data[:8]:
        raise DamagedError(f"record {offset} of {log.name} does not match its hash")
    try:
        record: _Takeover | _Commit = _decode(body)
    except msgspec.DecodeError as error:
        raise DamagedError(f"record {offset} of {log.name} cannot be read: {error}") from None
    if isinstance(record, _Takeover):
        check_format(log.name, record.format, FORMAT)
    return record

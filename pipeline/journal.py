"""Events on a log, with at most one writer whose records count.

A writer begins with a takeover record, whose offset is its epoch. Each of its commits carries that epoch and the
next sequence number, and readers skip any other. So a writer that was replaced can append, but to no effect, and
it finds the takeover in the gap before its record and acknowledges nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash
from msgspec import Struct, msgpack

from rollbook.infra.log import Log
from rollbook.schemas.errors import DamagedError, FencedError, InputError
from rollbook.schemas.events import Event
from rollbook.schemas.records import Position

FORMAT = 1
START = Position()


class _Takeover(Struct, tag="takeover", array_like=True):
    format: int


class _Commit(Struct, tag="commit", array_like=True):
    epoch: int
    sequence: int
    events: list[Event]


_decode = msgpack.Decoder(_Takeover | _Commit).decode


class Entry(NamedTuple):
    events: Sequence[Event]  # none for a takeover or a record that does not count
    before: Position
    after: Position
    size: int


def read(log: Log, position: Position = START) -> Iterator[Entry]:
    for offset, data in log.read(position.offset):
        record = _unseal(offset, data)
        events: Sequence[Event] = ()
        epoch, sequence = position.epoch, position.sequence
        if isinstance(record, _Takeover):
            if record.format != FORMAT:
                raise InputError(f"the journal has format {record.format}; upgrade Rollbook to read it")
            epoch, sequence = offset, 0
        elif record.epoch == epoch and record.sequence == sequence:
            events, sequence = record.events, sequence + 1
        elif (record.epoch, record.sequence) > (epoch, sequence):
            raise DamagedError(f"the journal lacks a record before offset {offset}")
        entry = Entry(events, position, Position(offset + 1, epoch, sequence), len(data))
        yield entry
        position = entry.after


def events(log: Log, position: Position = START) -> Iterator[Event]:
    for entry in read(log, position):
        yield from entry.events


class Writer:
    def __init__(self, log: Log, position: Position, replay: Callable[[Entry], None]) -> None:
        """Take the journal over, and `replay` what stands between `position` and the takeover."""
        self._log = log
        for entry in read(log, position):  # first, so that a journal which cannot be read is not written to
            replay(entry)
            position = entry.after
        epoch = log.append(_seal(_Takeover(FORMAT)))
        for entry in read(log, position):
            if entry.after.offset > epoch:
                break
            replay(entry)
        self.position = Position(epoch + 1, epoch, 0)

    def commit(self, events: list[Event]) -> int:
        """Make the events durable as one record, and return its size. After an exception, do not call again."""
        expected = self.position
        data = _seal(_Commit(expected.epoch, expected.sequence, events))
        offset = self._log.append(data)
        if offset != expected.offset and any(e.after.epoch != expected.epoch for e in read(self._log, expected)):
            raise FencedError("another coordinator has taken over this run")
        self.position = Position(offset + 1, expected.epoch, expected.sequence + 1)
        return len(data)


def _seal(record: _Takeover | _Commit) -> bytes:
    body = msgpack.encode(record)
    return xxhash.xxh3_64_digest(body) + body


def _unseal(offset: int, data: bytes) -> _Takeover | _Commit:
    body = memoryview(data)[8:]
    if xxhash.xxh3_64_digest(body) != data[:8]:
        raise DamagedError(f"record {offset} of the journal does not match its hash")
    try:
        record: _Takeover | _Commit = _decode(body)
    except msgspec.DecodeError as error:
        raise DamagedError(f"record {offset} of the journal cannot be read: {error}") from None
    return record

"""The interface to an append-only log."""

from collections.abc import Iterator
from typing import Protocol

MAX_RECORD_BYTES = 960_000  # within what a Kafka broker takes by default


class Log(Protocol):
    """Records in one order, at rising offsets from 0. Reads may run in other threads beside an append."""

    name: str  # for messages

    def append(self, record: bytes) -> int:
        """Store a record of up to `MAX_RECORD_BYTES` durably, and return its offset.

        It may be there twice. After an exception it may or may not be there.
        """

    def read(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Each record from `offset` on, with its offset."""

    def end(self) -> int:
        """One past the last offset."""

    def close(self) -> None: ...

"""A log in a SQLite file on a local disk: one writer, and any number of readers in any process."""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rollbook.infra.locks import lock
from rollbook.infra.store import FileStore
from rollbook.schemas.errors import DamagedError, UnavailableError

_PAGE_RECORDS = 32
_WAL_PAGES = 256  # then the file is written over, which syncs in half the time that growing it does


class SqliteLog:
    def __init__(self, path: Path, *, write: bool = False) -> None:
        self._path, self.name = path, str(path)
        if not path.is_file():
            raise DamagedError(f"{path} is missing")
        self._lock = lock(path.with_suffix(".lock"), f"another coordinator is writing to {path}") if write else None
        self._writer = self._connect("rw") if write else None
        # Some SQLite releases corrupt a WAL file that two connections write or checkpoint, so readers cannot.
        self._reader = self._connect("ro")
        self._reading = threading.Lock()

    @staticmethod
    def create(path: Path) -> None:
        """Make an empty log, unless there is one."""
        if path.exists():
            return
        with FileStore(path.parent).staging(path.name) as staged, closing(sqlite3.connect(staged)) as connection:
            connection.execute("CREATE TABLE log (offset INTEGER PRIMARY KEY, record BLOB NOT NULL)")
            connection.execute("PRAGMA journal_mode = WAL")

    def append(self, record: bytes) -> int:
        assert self._writer, "the log was opened for reading"
        try:
            offset = self._writer.execute(
                "INSERT INTO log VALUES ((SELECT coalesce(max(offset) + 1, 0) FROM log), ?)", (record,)
            ).lastrowid
        except sqlite3.Error as error:
            raise UnavailableError(f"cannot write to {self._path}: {error}") from None
        assert offset is not None
        return offset

    def extend(self, records: Iterable[bytes]) -> None:
        """Append many records with one sync."""
        assert self._writer, "the log was opened for reading"
        with self._writer:
            self._writer.execute("BEGIN")
            for record in records:
                self.append(record)

    def read(self, offset: int) -> Iterator[tuple[int, bytes]]:
        while True:
            page = self._query("SELECT offset, record FROM log WHERE offset >= ? LIMIT ?", offset, _PAGE_RECORDS)
            for found, record in page:
                if found != offset or not isinstance(record, bytes):
                    raise DamagedError(f"{self._path} lacks record {offset}")
                yield found, record
                offset += 1
            if len(page) < _PAGE_RECORDS:
                return

    def end(self) -> int:
        return int(self._query("SELECT coalesce(max(offset) + 1, 0) FROM log")[0][0])

    def close(self) -> None:
        with self._reading:
            self._reader.close()
        if self._writer and self._lock:
            self._writer.close()
            self._lock.close()

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self._path.absolute().as_uri()}?mode={mode}"
        if mode == "ro" and not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists():
            uri += "&immutable=1"  # with no writer at work, SQLite would otherwise have to make files beside it
        try:
            connection = sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}")
        except sqlite3.Error as error:
            raise DamagedError(f"cannot read {self._path}: {error}") from None
        return connection

    def _query(self, query: str, *parameters: int) -> list[Any]:
        try:
            with self._reading:
                return self._reader.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise DamagedError(f"cannot read {self._path}: {error}") from None

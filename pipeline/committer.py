"""Group commit: events change the state at once, and all that wait go to the journal as one record."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from rollbook.infra.log import Log
from rollbook.infra.store import FileStore
from rollbook.pipeline import journal, snapshots
from rollbook.schemas.errors import UnavailableError, describe
from rollbook.schemas.events import Event, Saved

SNAPSHOT_BYTES = 1 << 20  # of journal between snapshots, or a snapshot's own size if that is more
logger = logging.getLogger(__name__)


class Committer:
    """The state runs ahead of the journal, so nothing read from it may be revealed before `durable` returns.

    After a failed commit the two disagree for good, and every later call fails.
    """

    def __init__(self, log: Log, store: FileStore) -> None:
        self._log, self._store = log, store
        self.state, position = snapshots.load(store, log)
        self._unsnapshotted, self._snapshot_size = 0, 0
        self._writer = journal.Writer(log, position, self._replay)
        self.position = self._writer.position  # the durable end
        self.failure: BaseException | None = None
        self._thread = ThreadPoolExecutor(1, "journal")
        self._waiting: list[Event] = []
        self._partial_packs = set(self.state.partial_packs)
        self._next: asyncio.Event | None = None  # set when the waiting events have been dealt with
        self._last: asyncio.Event | None = None  # the same for the newest events, waiting or being written
        self._flusher: asyncio.Task[None] | None = None

    def record(self, events: list[Event]) -> None:
        self._check()
        for event in events:
            self.state.apply(event)
            self._waiting.append(event)
            if isinstance(event, Saved):
                self._partial_packs.add(event.partial.group.pack)
        if self._waiting and not self._next:
            self._next = self._last = asyncio.Event()
            self._flusher = self._flusher or asyncio.create_task(self._flush())

    async def durable(self) -> None:
        """Wait until everything recorded so far is in the journal."""
        if self._last:
            await self._last.wait()
        self._check()

    async def close(self) -> None:
        if self._flusher:
            await self._flusher
        self.failure = self.failure or UnavailableError("it was closed")
        self._thread.shutdown()

    def _check(self) -> None:
        if self.failure:
            raise UnavailableError(f"the coordinator has stopped: {describe(self.failure)}")

    def _replay(self, entry: journal.Entry) -> None:
        self._unsnapshotted += entry.size
        for event in entry.events:
            self.state.apply(event)

    async def _flush(self) -> None:
        while done := self._next:
            events, self._waiting, self._next = self._waiting, [], None
            # At this instant the state is exactly the journal plus `events`.
            due = self._unsnapshotted > max(SNAPSHOT_BYTES, self._snapshot_size)
            ledger = snapshots.encode(self.state) if due else None
            superseded = self._partial_packs.difference(self.state.partial_packs)
            self._partial_packs -= superseded
            try:
                self._check()
                self._unsnapshotted += await asyncio.wrap_future(self._thread.submit(self._writer.commit, events))
                self.position = self._writer.position
            except Exception as error:
                self.failure = self.failure or error
            else:
                if ledger:
                    self._unsnapshotted, self._snapshot_size = 0, len(ledger)
                if ledger or superseded:
                    self._thread.submit(self._tidy, ledger, superseded)
            done.set()
        self._flusher = None

    def _tidy(self, ledger: bytes | None, superseded: set[str]) -> None:
        try:
            for name in superseded:
                self._store.delete(name)
            if ledger:
                snapshots.write(self._store, self._log, self._writer.position, ledger)
        except OSError as error:
            logger.warning("could not write a snapshot or delete an old partial: %s", error)

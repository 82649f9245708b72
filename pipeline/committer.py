"""Group commit: events change the state at once, and all that wait go to the journal as one commit."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rollbook.infra.log import Log
from rollbook.infra.store import Store
from rollbook.pipeline import history, journal, snapshots
from rollbook.pipeline.state import State
from rollbook.schemas.errors import RollbookError, UnavailableError, describe
from rollbook.schemas.events import Event, Saved
from rollbook.schemas.records import Position

SNAPSHOT_BYTES = 1 << 20  # of events between snapshots, or a snapshot's own size if that is more
TRUST_SECONDS = 0.5  # for this long after the journal showed no takeover, a reply that commits nothing need not look
logger = logging.getLogger(__name__)


class Committer:
    """The state runs ahead of the journal, so nothing read from it may be revealed before `durable` returns.

    After a failed commit the two disagree for good, and every later call fails.

    Handing a commit to a thread costs as much as a sync on a quick disk. So while commits take less than
    `block_seconds` they block the event loop instead. A server leaves that at 0, and answers even if its disk hangs.
    """

    def __init__(self, log: Log, store: Store, approve: Callable[[State], None], block_seconds: float) -> None:
        self._log, self._store, self._block_seconds = log, store, block_seconds
        self._loop = asyncio.get_running_loop()
        self.state, position = snapshots.load(store, log)
        self._unsnapshotted, self._snapshot_size = 0, 0
        self._confirmed = time.monotonic()
        self._writer = journal.Writer(log, position, self._replay, lambda: approve(self.state))
        self.position = self._writer.position  # the durable end
        self.recent = history.Recent()
        self.failure: BaseException | None = None
        self.commits, self.commit_seconds = 0, 0.0
        self._last_seconds = 0.0
        self._began: float | None = None  # of the commit that is being written
        self._thread, self._tidier = ThreadPoolExecutor(1, "journal"), ThreadPoolExecutor(1, "tidier")
        self._waiting: list[Event] = []
        self._partial_packs = set(self.state.partial_packs)
        self._next: asyncio.Event | None = None  # set when the waiting events have been dealt with
        self._last: asyncio.Event | None = None  # the same for the newest events, waiting or being written

    @property
    def stalled_seconds(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    def record(self, events: list[Event]) -> None:
        self._check()
        for event in events:
            self.state.apply(event)
            self._waiting.append(event)
            if isinstance(event, Saved):
                self._partial_packs.add(event.partial.group.pack)
        if self._waiting:
            self._flush_soon()

    async def durable(self, *, afresh: bool = False) -> None:
        """Wait until everything recorded so far is in the journal, and this is known to be its writer still."""
        self._check()
        if afresh or time.monotonic() - self._confirmed > TRUST_SECONDS:
            self._flush_soon()
        if (last := self._last) and not last.is_set():
            if self._quick():
                await asyncio.sleep(0)  # after which it is written, in one turn of the loop and not two
            await last.wait()
        self._check()

    async def close(self) -> None:
        """A last snapshot also tells a later reader how long the journal should be."""
        while self._last and not self._last.is_set():
            await self._last.wait()
        if not self.failure and self._unsnapshotted:
            self._tidy_soon(snapshots.encode(self.state), set())
        self.failure = self.failure or UnavailableError("it was closed")
        self._thread.shutdown()
        await asyncio.to_thread(self._tidier.shutdown)

    def _quick(self) -> bool:
        return self._last_seconds < self._block_seconds

    def _check(self) -> None:
        if self.failure:
            raise UnavailableError(f"the coordinator has stopped: {describe(self.failure)}")

    def _replay(self, entry: journal.Entry) -> None:
        self._unsnapshotted += entry.size
        for event in entry.events:
            self.state.apply(event)

    def _flush_soon(self) -> None:
        if not self._next:
            self._next = self._last = asyncio.Event()
            if self._began is None:
                self._loop.call_soon(self._flush, self._next)

    def _flush(self, done: asyncio.Event) -> None:
        events, self._waiting, self._next = self._waiting, [], None
        # At this instant the state is exactly the journal plus `events`.
        due = self._unsnapshotted > max(SNAPSHOT_BYTES, self._snapshot_size)
        ledger = snapshots.encode(self.state) if due else None
        superseded = self._partial_packs.difference(self.state.partial_packs)
        self._partial_packs -= superseded
        self._began = began = time.monotonic()

        def finish(outcome: int | BaseException) -> None:
            if isinstance(outcome, BaseException):
                self.failure = self.failure or outcome
            else:
                self._note(events, outcome, began)
                if ledger:
                    self._unsnapshotted, self._snapshot_size = 0, len(ledger)
                if ledger or superseded:
                    self._tidy_soon(ledger, superseded)
            self._began = None
            done.set()
            if self._next:
                self._loop.call_soon(self._flush, self._next)

        if self.failure or self._quick():
            finish(self.failure or self._write(events))
        else:
            written = self._loop.run_in_executor(self._thread, self._write, events)
            written.add_done_callback(lambda _: finish(written.exception() or written.result()))

    def _write(self, events: list[Event]) -> int | Exception:
        """The size of the commit. With no events it only looks for a takeover."""
        try:
            if events:
                return self._writer.commit(events)
            self._writer.confirm()
        except Exception as error:
            return error
        return 0

    def _note(self, events: list[Event], size: int, began: float) -> None:
        if events:
            self.recent.add(events, self.position, self._writer.position)
            self._unsnapshotted, self._last_seconds = self._unsnapshotted + size, time.monotonic() - began
            self.commits, self.commit_seconds = self.commits + 1, self.commit_seconds + self._last_seconds
        self.position, self._confirmed = self._writer.position, began

    def _tidy_soon(self, ledger: bytes | None, superseded: set[str]) -> None:
        self._loop.run_in_executor(self._tidier, self._tidy, ledger, self.position, superseded)

    def _tidy(self, ledger: bytes | None, position: Position, superseded: set[str]) -> None:
        try:
            for name in superseded:
                self._store.delete(name)
            if ledger:
                snapshots.write(self._store, self._log, position, ledger)
        except (OSError, RollbookError) as error:
            logger.warning("could not write a snapshot or delete an old partial: %s", error)

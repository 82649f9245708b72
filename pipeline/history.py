"""Answers that the coordinator reads from the journal, so that it need not keep the past in memory."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from rollbook.infra.log import Log
from rollbook.pipeline import journal
from rollbook.schemas import events as e
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Batch, Cursor, GroupRef, Page, Position, Receipt

_RECENT_ITEMS = 8192  # commits and accepted groups together


class Recent:
    """The acceptances in the newest commits, so that a reader who keeps up costs no read of the journal."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Position, journal.Entry] = OrderedDict()
        self._items = 0

    def __contains__(self, position: Position) -> bool:
        return position in self._entries

    def add(self, entry: journal.Entry) -> None:
        accepted = _accepted(entry)
        self._entries[entry.before] = journal.Entry(accepted, entry.before, entry.after, entry.size)
        self._items += 1 + len(accepted)
        while self._items > _RECENT_ITEMS:
            self._items -= 1 + len(self._entries.popitem(last=False)[1].events)

    def read(self, position: Position) -> Iterator[journal.Entry]:
        while entry := self._entries.get(position):
            yield entry
            position = entry.after


def page(entries: Iterable[journal.Entry], cursor: Cursor, count: int) -> Page:
    """The next `count` accepted groups, all of which are among the entries from the cursor's position on."""
    groups: list[GroupRef] = []
    for entry in entries:
        for event in (accepted := _accepted(entry)):
            if event.sequence == cursor.count + len(groups):
                groups.append(event.result.group)
                if len(groups) == count:
                    return Page(groups, Cursor(cursor.count + count, entry.after if event is accepted[-1] else entry.before))
    raise InputError("the cursor does not belong to this run")


def _accepted(entry: journal.Entry) -> list[e.Accepted]:
    return [event for event in entry.events if isinstance(event, e.Accepted)]


def batch(log: Log, cursor: Cursor) -> Batch:
    """The recorded batch after a trainer's cursor."""
    for entry in journal.read(log, cursor.position):
        for event in entry.events:
            if isinstance(event, e.Batched) and event.step == cursor.count + 1:
                return Batch(event.step, event.groups, Cursor(event.step, entry.before))
    raise InputError("the trainer's cursor does not belong to this run")


def receipts(log: Log, tasks: set[str]) -> dict[str, Receipt]:
    return {
        event.result.group.task: Receipt(event.result.lease, event.sequence)
        for event in journal.events(log)
        if isinstance(event, e.Accepted) and event.result.group.task in tasks
    }

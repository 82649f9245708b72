"""Answers that the coordinator reads from the journal, so that it need not keep the past in memory."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from rollbook.infra.log import Log
from rollbook.pipeline import journal
from rollbook.schemas import events as e
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Batch, Cursor, GroupRef, Page, Position, Receipt

_RECENT_ITEMS = 8192  # commits and accepted groups together


Acceptances = tuple[list[e.Accepted], Position, Position]  # of one commit, with the places before and after it


class Recent:
    """The newest commits, so that a reader who keeps up costs no read of the journal."""

    def __init__(self) -> None:
        self._commits: OrderedDict[Position, Acceptances] = OrderedDict()
        self._items = 0

    def __contains__(self, position: Position) -> bool:
        return position in self._commits

    def add(self, events: Sequence[e.Event], before: Position, after: Position) -> None:
        self._commits[before] = (accepted := _accepted(events)), before, after
        self._items += 1 + len(accepted)
        while self._items > _RECENT_ITEMS:
            self._items -= 1 + len(self._commits.popitem(last=False)[1][0])

    def read(self, position: Position) -> Iterator[Acceptances]:
        while commit := self._commits.get(position):
            yield commit
            position = commit[2]


def acceptances(log: Log, position: Position) -> Iterator[Acceptances]:
    for entry in journal.read(log, position):
        yield _accepted(entry.events), entry.before, entry.after


def page(commits: Iterable[Acceptances], cursor: Cursor, count: int) -> Page:
    """The next `count` accepted groups, all of which are among the commits from the cursor's position on."""
    groups: list[GroupRef] = []
    for accepted, before, after in commits:
        for event in accepted:
            if event.sequence == cursor.count + len(groups):
                groups.append(event.result.group)
                if len(groups) == count:
                    return Page(groups, Cursor(cursor.count + count, after if event is accepted[-1] else before))
    raise InputError("the cursor does not belong to this run")


def _accepted(events: Sequence[e.Event]) -> list[e.Accepted]:
    return [event for event in events if type(event) is e.Accepted]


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

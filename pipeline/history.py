"""Answers that the coordinator reads from the journal, so that it need not keep the past in memory."""

from rollbook.infra.log import Log
from rollbook.pipeline import journal
from rollbook.schemas import events as e
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Batch, Cursor, GroupRef, Page, Receipt


def page(log: Log, cursor: Cursor, count: int) -> Page:
    """The next `count` accepted groups, all of which are durable."""
    groups: list[GroupRef] = []
    for entry in journal.read(log, cursor.position):
        for event in entry.events:
            if isinstance(event, e.Accepted) and event.sequence == cursor.count + len(groups):
                groups.append(event.result.group)
                if len(groups) == count:
                    position = entry.after if event is entry.events[-1] else entry.before
                    return Page(groups, Cursor(cursor.count + count, position))
    raise InputError("the cursor does not belong to this run")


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

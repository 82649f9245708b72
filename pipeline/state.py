"""The queue's state: a fold of the journal that does no I/O and reads no clock.

It holds live tasks only. A task that is trained, filtered, stale or refused leaves nothing but a count.
"""

from collections import Counter, OrderedDict
from typing import Generic, TypeVar, assert_never

from msgspec import Struct

from rollbook.schemas import events as e
from rollbook.schemas.records import (
    FATES,
    Claim,
    Cursor,
    DeadLetter,
    Fate,
    GroupRef,
    LastError,
    Policy,
    Prompt,
    Receipt,
    Source,
    Version,
    task_id,
)

RECENT_RECEIPTS = 4096  # older ones are looked up in the journal
K = TypeVar("K")


class Task(Struct, array_like=True):
    id: str
    number: int  # in order of submission
    prompt: Prompt | None  # dropped once the group is accepted
    fate: Fate = "pending"
    since: int | None = None  # None until it is admitted; then no token of it is from before this step
    group: GroupRef | None = None  # its partial or, once ready, its result
    attempts: int = 0
    lease: int = 0
    worker: str = ""
    request: str = ""
    advanced: bool = False  # whether the current lease has saved new tokens
    reason: str = ""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.lease)


class Ledger(Struct):
    """All that a snapshot must hold."""

    policy: Policy = Policy()
    tasks: dict[str, Task] = {}  # in the order in which they last moved, so that the indexes can be rebuilt
    sources: dict[str, Source] = {}
    cursors: dict[str, Cursor] = {}
    receipts: dict[str, Receipt] = {}
    versions: list[Version] = []  # from the last anchor but one, as far as they are kept
    closed: dict[Fate, int] = {}
    submitted: int = 0
    leases: int = 0
    accepted: int = 0
    failed: int = 0
    step: int = 0  # of the newest recorded batch
    trainer: str = ""
    last_dead: DeadLetter | None = None
    last_error: LastError | None = None
    created: e.Created | None = None


class Buckets(dict[K, OrderedDict[str, Task]], Generic[K]):
    """Tasks by some key, first in first out. No bucket is empty."""

    def add(self, key: K, task: Task) -> None:
        if key not in self:
            self[key] = OrderedDict()
        self[key][task.id] = task

    def remove(self, key: K, task: Task) -> None:
        del self[key][task.id]
        if not self[key]:
            del self[key]

    def total(self) -> int:
        return sum(map(len, self.values()))


class State:
    def __init__(self, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self._receipts = self.ledger.receipts = OrderedDict(self.ledger.receipts)
        self.fresh: Buckets[int] = Buckets()  # pending and not admitted, by priority
        self.returned: Buckets[int] = Buckets()  # pending again, by `since`
        self.leased: Buckets[int] = Buckets()  # by `since`
        self.ready: Buckets[int] = Buckets()  # by `since`
        self.dead: Buckets[int] = Buckets()  # in one bucket
        self.granted: Buckets[str] = Buckets()  # leased, by request
        self.partial_packs: Counter[str] = Counter()
        for task in self.ledger.tasks.values():
            self._index(task)

    @property
    def version(self) -> Version | None:
        return self.ledger.versions[-1] if self.ledger.versions else None

    @property
    def published_step(self) -> int:
        return self.version.step if self.version else 0

    @property
    def pending(self) -> int:
        return self.fresh.total() + self.returned.total()

    @property
    def admitted(self) -> int:
        return self.returned.total() + self.leased.total() + self.ready.total()

    def fates(self) -> dict[Fate, int]:
        live = {"pending": self.pending, "leased": self.leased.total(), "ready": self.ready.total()}
        live["dead"] = self.dead.total()
        return {fate: live.get(fate, 0) + self.ledger.closed.get(fate, 0) for fate in FATES}

    def holder(self, claim: Claim) -> Task | None:
        """The task, if this lease on it still stands."""
        task = self.ledger.tasks.get(claim.task)
        return task if task and task.fate == "leased" and task.lease == claim.number else None

    def apply(self, event: e.Event) -> None:
        ledger = self.ledger
        match event:
            case e.Accepted():
                self._accepted(event)
            case e.Submitted():
                self._submitted(event)
            case e.Leased():
                self._leased(event)
            case e.Saved(partial):
                task = self._take(partial.group.task)
                task.group, task.advanced = partial.group, True
                self._put(task, "leased")
            case e.Released(claim, reason, spent):
                task = self._take(claim.task)
                task.attempts, task.reason = task.attempts + spent, reason
                ledger.last_error = LastError(task.id, reason) if spent else ledger.last_error
                self._put(task, "pending")
            case e.Died(claim, reason):
                task = self._take(claim.task)
                task.reason, ledger.last_dead = reason, DeadLetter(task.id, reason)
                ledger.failed, ledger.last_error = ledger.failed + 1, LastError(task.id, reason)
                self._put(task, "dead")
            case e.Retried(tasks):
                for id in tasks:
                    task = self._take(id)
                    task.attempts, task.since = 0, None
                    self._put(task, "pending")
            case e.Dropped(id):
                self._take(id)
                self._close("stale")
            case e.Withdrawn(tasks):
                for id in tasks:
                    self._take(id)
                self._close("filtered", len(tasks))
            case e.Batched(step, groups):
                for group in groups:
                    self._take(group.task)
                self._close("trained", len(groups))
                ledger.step = step
            case e.Published(version):
                self._published(version)
            case e.CursorSaved(name, cursor):
                ledger.cursors[name] = cursor
            case e.TrainerJoined(trainer):
                ledger.trainer = trainer
            case e.Configured(policy):
                ledger.policy = policy
            case e.Created():
                ledger.created = event
            case _:
                assert_never(event)

    def _submitted(self, event: e.Submitted) -> None:
        ledger = self.ledger
        for position, prompt in enumerate(event.prompts, event.start):
            id = task_id(event.source, position)
            if prompt.refused:
                ledger.last_dead = DeadLetter(id, prompt.refused)
                self._close("dead")
            else:
                self._put(Task(id, ledger.submitted, prompt), "pending")
            ledger.submitted += 1
        ledger.sources[event.source] = Source(event.start + len(event.prompts), event.cursor)

    def _leased(self, event: e.Leased) -> None:
        step = self.published_step
        for claim in event.claims:
            task = self._take(claim.task)
            if task.since is None:
                task.since = step
                if task.group and task.group.since < step:  # a retried task's tokens are too old for a new admission
                    task.group = None
            task.lease, task.worker, task.request, task.advanced = claim.number, event.worker, event.request, False
            self.ledger.leases = claim.number
            self._put(task, "leased")

    def _accepted(self, event: e.Accepted) -> None:
        result = event.result
        task = self._take(result.group.task)
        self.ledger.accepted = event.sequence + 1
        self._receipts[task.id] = Receipt(result.lease, event.sequence)
        if len(self._receipts) > RECENT_RECEIPTS:
            self._receipts.popitem(last=False)
        if result.filtered:
            self._close("filtered")
        else:
            task.prompt, task.group, task.since = None, result.group, result.group.since
            self._put(task, "ready")

    def _published(self, version: Version) -> None:
        versions, first = self.ledger.versions, version.oldest
        if version.anchor:
            first = max([first, *(earlier.id for earlier in versions if earlier.anchor)])
        self.ledger.versions = [earlier for earlier in versions if earlier.id >= first] + [version]

    def _close(self, fate: Fate, count: int = 1) -> None:
        self.ledger.closed[fate] = self.ledger.closed.get(fate, 0) + count

    def _put(self, task: Task, fate: Fate) -> None:
        task.fate = fate
        self.ledger.tasks[task.id] = task
        self._index(task)

    def _index(self, task: Task) -> None:
        buckets, key = self._place(task)
        buckets.add(key, task)
        if task.fate == "leased":
            self.granted.add(task.request, task)
        if task.group and task.fate != "ready":
            self.partial_packs[task.group.pack] += 1

    def _take(self, id: str) -> Task:
        task = self.ledger.tasks.pop(id)
        buckets, key = self._place(task)
        buckets.remove(key, task)
        if task.fate == "leased":
            self.granted.remove(task.request, task)
        if task.group and task.fate != "ready":
            self.partial_packs[task.group.pack] -= 1
            if not self.partial_packs[task.group.pack]:
                del self.partial_packs[task.group.pack]
        return task

    def _place(self, task: Task) -> tuple[Buckets[int], int]:
        if task.fate == "dead":
            return self.dead, 0
        if task.since is None:
            assert task.prompt
            return self.fresh, task.prompt.priority
        if task.fate == "pending":
            return self.returned, task.since
        return self.leased if task.fate == "leased" else self.ready, task.since

"""The queue's state: a fold of the journal that does no I/O and reads no clock.

It holds live tasks only. A task that is trained, filtered, stale or refused leaves nothing but a count.
Evaluation tasks are indexed apart, so that nothing which fills a batch can see them.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar, assert_never

from msgspec import Struct, json

from rollbook.pipeline.tallies import Tally, name_and_step
from rollbook.schemas import events as e
from rollbook.schemas.records import (
    FATES,
    Claim,
    Cursor,
    DeadLetter,
    Evaluation,
    Fate,
    GroupRef,
    LastError,
    Policy,
    Prompt,
    Receipt,
    Scoring,
    Source,
    Version,
    task_id,
)

RECENT_RECEIPTS = 4096  # older ones are looked up in the journal
MAX_REASONS = 16  # a filter may give each group a reason of its own
OTHER_REASONS = "other reasons"
_REASON_LENGTH = 300
K = TypeVar("K")


class Task(Struct, array_like=True):
    id: str
    number: int  # in order of submission
    prompt: Prompt | None  # dropped once the group is accepted
    fate: Fate = "pending"
    since: int | None = None  # None until it is admitted; then no token of it is from before this step
    group: GroupRef | None = None  # once it is ready
    partial: Sequence[GroupRef] = ()
    attempts: int = 0
    lease: int = 0
    worker: str = ""
    request: str = ""
    advanced: bool = False  # whether the current lease has saved new tokens
    reason: str = ""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.lease)

    @property
    def source(self) -> str:
        return self.id.rpartition(":")[0]

    @property
    def is_evaluation(self) -> bool:
        return self.prompt is not None and self.prompt.evaluation is not None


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
    reward_errors: int = 0
    filtered: int = 0  # while the next batch was short of groups
    filter_reasons: dict[str, int] = {}  # of those
    evaluated: dict[str, int] = {}  # the newest step at which each set was submitted
    tallies: dict[str, Tally] = {}  # of the evaluations of the newest version, by source
    evaluations: list[Evaluation] = []  # each set's first and its newest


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
        self.dead: Buckets[int] = Buckets()  # 1 for those of an evaluation, and 0
        self.evaluation_pending: Buckets[int] = Buckets()  # 0 for those already begun, and 1
        self.evaluation_leased: Buckets[int] = Buckets()  # in one bucket
        self.granted: Buckets[str] = Buckets()  # all that are leased, by request
        self.partial_packs: Counter[str] = Counter()
        for task in self.ledger.tasks.values():
            self._index(task)
            self.partial_packs.update(part.pack for part in task.partial)

    @property
    def version(self) -> Version | None:
        return self.ledger.versions[-1] if self.ledger.versions else None

    @property
    def published_step(self) -> int:
        return self.version.step if self.version else 0

    @property
    def pending(self) -> int:
        """Of the tasks that are for training, as is `admitted`."""
        return self.fresh.total() + self.returned.total()

    @property
    def admitted(self) -> int:
        return self.returned.total() + self.leased.total() + self.ready.total()

    def fates(self) -> dict[Fate, int]:
        live = {
            "pending": self.pending + self.evaluation_pending.total(),
            "leased": self.leased.total() + self.evaluation_leased.total(),
            "ready": self.ready.total(),
            "dead": self.dead.total(),
        }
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
                self._cut_partial(task, partial.part)
                task.partial, task.advanced = [*task.partial, partial.group], True
                self.partial_packs[partial.group.pack] += 1
                self._put(task, "leased")
            case e.Unsaved(tasks):
                for task in map(self._take, tasks):
                    self._cut_partial(task)
                    self._put(task, task.fate)
            case e.Released(claim, reason, spent):
                task = self._take(claim.task)
                task.attempts, task.reason = task.attempts + spent, reason
                ledger.last_error = LastError(task.id, reason) if spent else ledger.last_error
                self._put(task, "pending")
            case e.Died(claim, reason):
                self._died(self._take(claim.task), reason)
            case e.Retried(tasks):
                for id in tasks:
                    task = self._take(id)
                    task.attempts, task.since = 0, None
                    if task.is_evaluation:
                        ledger.tallies[task.source].dead -= 1
                    self._put(task, "pending")
            case e.Dropped(id):
                self._take(id)
                self._close("stale")
            case e.Withdrawn(tasks):
                for task in map(self._take, tasks):
                    self._cut_partial(task)
                    if task.is_evaluation:
                        ledger.tallies[task.source].withdrawn += 1
                        self._settle(task.source)
                self._close("filtered", len(tasks))
            case e.Batched(step, groups):
                for group in groups:
                    self._take(group.task)
                self._close("trained", len(groups))
                ledger.step, ledger.filtered, ledger.filter_reasons = step, 0, {}
                self._forget_evaluations()
            case e.Published(version):
                self._published(version)
                self._forget_evaluations()
            case e.CursorSaved(name, cursor):
                ledger.cursors[name] = cursor
            case e.TrainerJoined(trainer):
                ledger.trainer = trainer
            case e.Configured(policy):
                ledger.policy, ledger.filtered, ledger.filter_reasons = policy, 0, {}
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
        if event.prompts and event.prompts[0].evaluation is not None:
            self._begin_evaluation(event)
        else:
            ledger.sources[event.source] = Source(event.start + len(event.prompts), event.cursor)

    def _begin_evaluation(self, event: e.Submitted) -> None:
        name, step = name_and_step(event.source)
        version, scoring = self.version.id if self.version else None, json.decode(event.cursor, type=Scoring)
        refused = sum(bool(prompt.refused) for prompt in event.prompts)
        self.ledger.evaluated[name] = step
        self.ledger.tallies[event.source] = Tally(name, step, version, len(event.prompts), scoring, dead=refused)
        self._settle(event.source)

    def _settle(self, source: str) -> None:
        """Give the result of an evaluation that has no tasks left. One that was cut short gives none."""
        ledger, tally = self.ledger, self.ledger.tallies[source]
        if not tally.left and not tally.withdrawn:
            same = [earlier for earlier in ledger.evaluations if earlier.name == tally.name]
            replaced = same if same and same[0].step == tally.step else same[1:]  # a retry ends one a second time
            ledger.evaluations = [kept for kept in ledger.evaluations if kept not in replaced] + [tally.result()]

    def _forget_evaluations(self) -> None:
        """The weights move on, so their dead tasks can no longer be retried."""
        self.ledger.tallies = {source: tally for source, tally in self.ledger.tallies.items() if tally.left}
        for id in list(self.dead.get(1, ())):
            self._cut_partial(self._take(id))
            self._close("dead")

    def _died(self, task: Task, reason: str) -> None:
        ledger = self.ledger
        task.reason, ledger.last_dead = reason, DeadLetter(task.id, reason)
        ledger.failed, ledger.last_error = ledger.failed + 1, LastError(task.id, reason)
        self._put(task, "dead")
        if task.is_evaluation:
            ledger.tallies[task.source].dead += 1
            self._settle(task.source)

    def _leased(self, event: e.Leased) -> None:
        step = self.published_step
        for claim in event.claims:
            task = self._take(claim.task)
            if task.since is None:
                task.since = step
                if any(part.since < step for part in task.partial):  # a retried task's tokens are too old by now
                    self._cut_partial(task)
            task.lease, task.worker, task.request, task.advanced = claim.number, event.worker, event.request, False
            self.ledger.leases = claim.number
            self._put(task, "leased")

    def _accepted(self, event: e.Accepted) -> None:
        result = event.result
        task = self._take(result.group.task)
        if task.partial:
            self._cut_partial(task)
        self.ledger.accepted = event.sequence + 1
        self._receipts[task.id] = Receipt(result.lease, event.sequence)
        if len(self._receipts) > RECENT_RECEIPTS:
            self._receipts.popitem(last=False)
        self.ledger.reward_errors += result.rewards.count(None)
        if task.is_evaluation:
            self._close("filtered")
            self.ledger.tallies[task.source].add(result.rewards)
            self._settle(task.source)
        elif result.filtered:
            self._filtered(result.filtered[:_REASON_LENGTH])
        else:
            task.prompt, task.group, task.since = None, result.group, result.group.since
            self._put(task, "ready")

    def _filtered(self, reason: str) -> None:
        self._close("filtered")
        ledger, reasons = self.ledger, self.ledger.filter_reasons
        if ledger.policy.trains and self.ready.total() < ledger.policy.groups:  # or else it was for a later batch
            reason = reason if reason in reasons or len(reasons) < MAX_REASONS else OTHER_REASONS
            ledger.filtered, reasons[reason] = ledger.filtered + 1, reasons.get(reason, 0) + 1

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

    def _cut_partial(self, task: Task, kept: int = 0) -> None:
        for part in task.partial[kept:]:
            self.partial_packs[part.pack] -= 1
            if not self.partial_packs[part.pack]:
                del self.partial_packs[part.pack]
        task.partial = task.partial[:kept]

    def _take(self, id: str) -> Task:
        task = self.ledger.tasks.pop(id)
        buckets, key = self._place(task)
        buckets.remove(key, task)
        if task.fate == "leased":
            self.granted.remove(task.request, task)
        return task

    def _place(self, task: Task) -> tuple[Buckets[int], int]:
        if task.fate == "dead":
            return self.dead, int(task.is_evaluation)
        if task.is_evaluation:
            pending = task.fate == "pending"
            return (self.evaluation_pending, int(task.since is None)) if pending else (self.evaluation_leased, 0)
        if task.since is None:
            assert task.prompt
            return self.fresh, task.prompt.priority
        if task.fate == "pending":
            return self.returned, task.since
        return self.leased if task.fate == "leased" else self.ready, task.since

"""The one process that changes a run's queue: it joins the pure rules to the journal and to a clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from msgspec.structs import replace

from rollbook.infra.log import Log
from rollbook.infra.store import Store
from rollbook.pipeline import evaluations, history, rules
from rollbook.pipeline.committer import Committer
from rollbook.pipeline.deadlines import Deadlines
from rollbook.pipeline.roster import Roster
from rollbook.pipeline.state import State, Task
from rollbook.pipeline.status import summarise, with_reports
from rollbook.schemas import events as e
from rollbook.schemas.errors import FencedError, InputError, UnavailableError
from rollbook.schemas.records import (
    PARTIALS,
    Batch,
    Claim,
    Cursor,
    Lease,
    OldestLease,
    Page,
    Policy,
    Prompt,
    Receipt,
    Report,
    Result,
    Source,
    Status,
    Version,
)

T = TypeVar("T")
STALL_SECONDS = 1.0  # a commit that takes longer is what the run is waiting for


@asynccontextmanager
async def coordinate(
    log: Log,
    store: Store,
    policy: Policy,
    clock: Callable[[], float] = time.monotonic,
    *,
    approve: Callable[[State], None] = lambda state: None,
    block_seconds: float = 0,
) -> AsyncIterator["Coordinator"]:
    """Take over the run in `log`, and expire its leases while the block lasts. `approve` may refuse it by raising."""
    committer = Committer(log, store, approve, block_seconds)
    coordinator = Coordinator(log, committer, policy, clock)
    try:
        await committer.durable()
        yield coordinator
    finally:
        coordinator.watcher.cancel()
        await committer.close()


class Coordinator:
    """Implements `Queue`, where the methods are described."""

    def __init__(self, log: Log, committer: Committer, policy: Policy, clock: Callable[[], float]) -> None:
        self._log, self.committer, self._policy, self._clock = log, committer, policy, clock
        self._state = committer.state
        self._changed = asyncio.Event()
        self._deadlines = Deadlines(policy)
        self._roster = Roster(clock)
        self._revealed = summarise(self._state, live=True)  # the newest status that is known to be durable
        self._exhausted = False
        self._inherit_leases()
        if policy != self._state.ledger.policy or rules.over_budget(self._state):
            self._record([e.Configured(policy)])  # which also gives a resumed run a new budget of filtered groups
        self._record(evaluations.withdraw(self._state))
        self.watcher = asyncio.create_task(self._watch())  # ends with an error if the journal fails

    async def source(self, name: str) -> Source:
        return await self._reply(self._state.ledger.sources.get(name, Source()))

    async def submit(self, source: str, start: int, prompts: list[Prompt], cursor: str = "", wait: float = 0) -> Source:
        def attempt() -> bool:
            events = rules.submit(self._state, source, start, prompts, cursor)
            self._record(events or [])
            return events is not None

        await self._until(attempt, wait)
        return await self.source(source)

    async def demand(self, exhausted: bool = False, wait: float = 0) -> int:
        if exhausted != self._exhausted:
            self._exhausted = exhausted
            self._notify()
        return await self._reply(await self._until(lambda: 0 if exhausted else rules.demand(self._state), wait))

    async def evaluations_due(self, wait: float = 0) -> list[tuple[str, int]]:
        def attempt() -> list[tuple[str, int]]:
            names = evaluations.due(self._state, ending=self._ending()) if evaluations.has_weights(self._state) else []
            return [(name, self._state.ledger.step) for name in names]

        return await self._reply(await self._until(attempt, wait))

    async def evaluate(self, name: str, step: int, prompts: list[Prompt]) -> None:
        rules.check_prompts(prompts)
        self._record(evaluations.submit(self._state, name, step, prompts, ending=self._ending()))
        await self._reply(None)

    async def join_worker(self, worker: str) -> None:
        name = worker.partition("/")[0]
        for task in self._leased():
            if task.worker != worker and task.worker.partition("/")[0] == name:
                self._abandon(task, f"worker {name} was restarted")
        await self._reply(None)

    async def lease(self, worker: str, request: str, limit: int, wait: float = 0) -> list[Lease]:
        def attempt() -> list[Lease]:
            self._record(rules.lease(self._state, worker, request, limit))
            version = self._state.version.id if self._state.version else 0
            tasks = self._state.granted[request].values() if request in self._state.granted else ()
            return [Lease(task.claim, task.prompt, list(task.partial), version) for task in tasks if task.prompt]

        return await self._reply(await self._until(attempt, wait))

    async def heartbeat(self, progress: list[tuple[Claim, int]]) -> list[Claim]:
        lost = []
        for claim, count in progress:
            if self._state.holder(claim):
                self._deadlines.renew(claim, count, self._clock())
            else:
                lost.append(claim)
        return await self._reply(lost)

    async def save(self, partials: list[Result]) -> None:
        if any(not partial.group.pack.startswith(f"{PARTIALS}/") for partial in partials):
            raise InputError(f"a partial must be stored under {PARTIALS}/, since it is deleted once superseded")
        for partial in partials:
            self._record(rules.save(self._state, partial))
        await self._reply(None)

    async def complete(self, results: list[Result]) -> list[Receipt | None]:
        if any(result.group.pack.startswith(f"{PARTIALS}/") for result in results):
            raise InputError(f"a finished group cannot be stored under {PARTIALS}/, whose files are deleted")
        ledger = self._state.ledger
        receipts: dict[str, Receipt] = {}
        for result in results:
            self._record(rules.complete(self._state, result))
            if result.group.task in ledger.receipts:
                receipts[result.group.task] = ledger.receipts[result.group.task]
        await self._reply(None)
        forgotten = {result.group.task for result in results} - receipts.keys()
        forgotten = {task for task in forgotten if task not in ledger.tasks or ledger.tasks[task].fate == "ready"}
        if forgotten:
            receipts |= await asyncio.to_thread(history.receipts, self._log, forgotten)
        found = [receipts.get(result.group.task) for result in results]
        return [r if r and r.lease == result.lease else None for r, result in zip(found, results, strict=True)]

    async def release(self, claims: list[Claim], reason: str, failed: bool = False) -> None:
        for claim in claims:
            self._record(rules.release(self._state, claim, reason, failed=failed))
        await self._reply(None)

    async def retry(self, tasks: list[str] | None = None) -> list[str]:
        events = rules.retry(self._state, tasks)
        self._record(events)
        return await self._reply([task for event in events if isinstance(event, e.Retried) for task in event.tasks])

    async def cursor(self, name: str) -> Cursor:
        return await self._reply(self._state.ledger.cursors.get(name, Cursor()))

    async def read(self, cursor: Cursor, limit: int, wait: float = 0) -> Page:
        await self._until(lambda: self._state.ledger.accepted > cursor.count, wait)
        count = await self._reply(min(limit, self._state.ledger.accepted - cursor.count))
        if count <= 0:
            return Page([], cursor)
        if cursor.position in self.committer.recent:
            return history.page(self.committer.recent.read(cursor.position), cursor, count)
        return await asyncio.to_thread(history.page, history.acceptances(self._log, cursor.position), cursor, count)

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        self._record(await self._until(lambda: rules.save_cursor(self._state, name, cursor), 0))
        await self._reply(None)

    async def join_trainer(self, trainer: str) -> None:
        if trainer != self._state.ledger.trainer:
            self._record([e.TrainerJoined(trainer)])
        await self._reply(None)

    async def batch(self, trainer: str, cursor: Cursor, wait: float = 0) -> Batch | None:
        ledger, step = self._state.ledger, cursor.count + 1

        def attempt() -> Batch | bool:
            if cursor.count > ledger.step:
                raise InputError(f"the trainer is at step {cursor.count}, but the journal ends at step {ledger.step}")
            rules.check_trainer(self._state, trainer)
            if step <= ledger.step:
                return True
            self._record(rules.drop_stale(self._state))
            events = rules.batch(self._state)
            self._record(events)
            for event in events:
                if isinstance(event, e.Batched):
                    return Batch(step, event.groups, Cursor(step, self.committer.position))
            return False

        found = await self._reply(await self._until(attempt, wait))
        if found is True:
            return await asyncio.to_thread(history.batch, self._log, cursor)
        return found or None

    async def starved(self) -> bool:
        return await self._reply(self._ending() and not evaluations.owed(self._state, ending=True))

    async def publish(self, trainer: str, version: Version, wait: float = 0) -> bool:
        def attempt() -> bool:
            rules.check_trainer(self._state, trainer)
            events = rules.publish(self._state, version)
            self._record(events or [])
            return events is not None

        return await self._reply(await self._until(attempt, wait))

    async def versions(self, after: int = -1, wait: float = 0) -> list[Version]:
        newer = await self._until(lambda: self._state.version and self._state.version.id > after, wait)
        return await self._reply(self._state.ledger.versions if newer else [])

    async def report(self, report: Report) -> None:
        self._roster.hear(report)
        await self._reply(None)

    async def engines(self) -> list[Report]:
        return await self._reply([report for report in self._roster.reports() if report.address])

    async def status(self) -> Status:
        status = summarise(self._state, live=True, ending=self._ending())
        try:
            async with asyncio.timeout(STALL_SECONDS):
                status = self._revealed = await self._reply(status)
        except TimeoutError:
            waiting_for = f"{self._log.name}, which has not answered for {self.committer.stalled_seconds:.0f} s"
            status = replace(self._revealed, stage="journal", waiting_for=waiting_for)
        oldest = None
        if found := self._deadlines.oldest(self._clock()):
            task = self._state.ledger.tasks[found[0].task]
            oldest = OldestLease(task.id, task.worker.partition("/")[0], round(found[1], 1), round(found[2], 1))
        last_error = self._roster.last_error() or status.last_error
        return with_reports(replace(status, oldest_lease=oldest, last_error=last_error), self._roster.reports())

    def expire(self) -> None:
        """End the leases whose time is up."""
        for claim, reason, stuck in self._deadlines.expired(self._clock()):
            if stuck:
                self._record(rules.release(self._state, claim, reason, failed=True))
            else:
                self._abandon(self._state.ledger.tasks[claim.task], reason)

    async def _watch(self) -> None:
        tick = min(1.0, self._policy.lease_seconds / 4)
        while not self.committer.failure:
            before = time.monotonic()
            await asyncio.sleep(tick)
            with suppress(UnavailableError):  # the failure itself is raised below
                await self.committer.durable()  # which is how an idle coordinator learns that it was replaced
                if time.monotonic() - before > tick + self._policy.lease_seconds / 2:
                    self._inherit_leases()  # this process or its journal was stuck, so the silence was not the workers'
                self.expire()
        raise self.committer.failure

    def _ending(self) -> bool:
        """Whether the prompts have run out with too few groups left for a batch."""
        state = self._state
        return self._exhausted and not state.pending and not state.leased and state.ready.total() < self._policy.groups

    def _abandon(self, task: Task, reason: str) -> None:
        """A worker has gone. The task is suspected of causing that, unless it had advanced or we were gone too."""
        failed = not task.advanced and not self._deadlines.inherited(task.claim)
        self._record(rules.release(self._state, task.claim, reason, failed=failed))

    def _inherit_leases(self) -> None:
        for task in self._leased():
            self._deadlines.start(task.claim, self._clock(), inherited=True)

    def _leased(self) -> list[Task]:
        return [task for tasks in self._state.granted.values() for task in tasks.values()]

    def _record(self, events: list[e.Event]) -> None:
        self.committer.record(events)
        for event in events:
            match event:
                case e.Accepted(result=result):
                    self._deadlines.end(Claim(result.group.task, result.lease))
                case e.Leased(claims=claims):
                    for claim in claims:
                        self._deadlines.start(claim, self._clock())
                case e.Released(claim, spent=False):
                    self._deadlines.end(claim)
                case e.Released(claim, reason) | e.Died(claim, reason):
                    self._deadlines.end(claim)
                    self._roster.note_error(claim.task, reason)
        if events:
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _reply(self, value: T) -> T:
        await self.committer.durable()
        return value

    async def _until(self, attempt: Callable[[], T], wait: float) -> T:
        """Call `attempt` after each change until it gives something, for at most `wait` seconds."""
        try:
            result = attempt()
            if not result and wait > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        while not result:
                            await self._changed.wait()
                            result = attempt()
        except (InputError, FencedError):
            # A refusal ends its caller, so it must not rest on the state of a coordinator that has been replaced.
            await self.committer.durable(afresh=True)
            raise
        return result

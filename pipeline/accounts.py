"""The whole history of each task, folded from the journal with none of the coordinator's code."""

import xxhash
from msgspec import Struct

from rollbook.schemas import events as e
from rollbook.schemas.records import FATES, Claim, Fate, GroupRef, Policy, Version, task_id


class Account(Struct, gc=False, array_like=True):
    task: str
    number: int  # in order of submission
    origin: str
    prompt_hash: int
    fate: Fate
    reason: str | None = None
    leases: int = 0
    lease: int = 0
    group: GroupRef | None = None
    sequence: int | None = None  # once accepted
    step: int | None = None
    samples: int | None = None  # if the task has a number of its own
    partial: tuple[GroupRef, ...] = ()

    @property
    def settled(self) -> bool:
        """Whether it has a group, and a fate that can never change."""
        return self.sequence is not None and self.fate != "ready"


class Accounts(Struct):
    """An event that breaks a rule is noted in `problems` and otherwise passed over."""

    tasks: dict[str, Account] = {}
    versions: list[Version] = []
    problems: list[str] = []
    submitted: int = 0
    accepted: int = 0
    compacted: int = 0  # tasks whose sequence is below this are in tables, and are forgotten here once settled
    step: int = 0
    max_lag: float = 0  # the loosest bound ever configured
    policy: Policy = Policy()
    counts: dict[str, int] = {}

    def fates(self) -> dict[Fate, int]:
        counts = dict.fromkeys(FATES, 0)
        for account in self.tasks.values():
            counts[account.fate] += 1
        return counts

    def with_groups(self) -> list[Account]:
        """In order of acceptance."""
        return sorted((it for it in self.tasks.values() if it.sequence is not None), key=lambda it: it.sequence or 0)

    def forget(self, compacted: int) -> None:
        self.compacted = compacted
        for account in list(self.tasks.values()):
            self._forget(account)

    def apply(self, event: e.Event) -> None:
        match event:
            case e.Submitted():
                self._submitted(event)
            case e.Leased(claims=claims):
                for claim in claims:
                    if account := self._move(claim.task, "pending", "leased"):
                        account.lease, account.leases = claim.number, account.leases + 1
            case e.Saved(partial):
                if account := self._end_lease(Claim(partial.group.task, partial.lease), "leased"):
                    account.partial = (*account.partial[: partial.part], partial.group)
            case e.Unsaved(tasks):
                for task in filter(self.tasks.__contains__, tasks):
                    self.tasks[task].partial = ()
            case e.Released(claim, reason):
                self._end_lease(claim, "pending", reason)
            case e.Died(claim, reason):
                self._end_lease(claim, "dead", reason)
            case e.Retried(tasks):
                for task in tasks:
                    if account := self._move(task, "dead", "pending"):
                        account.partial = ()  # the queue may drop a retried task's partial
            case e.Accepted():
                self._accepted(event)
            case e.Dropped(task, reason):
                if account := self._move(task, "ready", "stale", reason):
                    self._forget(account)
            case e.Withdrawn(tasks, reason):
                for task in tasks:
                    self._move(task, "pending", "filtered", reason)
            case e.Batched():
                self._batched(event)
            case e.Published(version):
                self._expect("version", version.id, len(self.versions))
                if version.step > self.step:
                    self.problems.append(f"version {version.id} is of step {version.step}, which has no batch")
                self.versions.append(version)
            case e.Configured(policy):
                self.policy = policy
                self.max_lag = max(self.max_lag, float("inf") if policy.max_staleness is None else policy.max_staleness)

    def _submitted(self, event: e.Submitted) -> None:
        self._expect(f"position of source {event.source}", event.start, self.counts.get(event.source, 0))
        self.counts[event.source] = event.start + len(event.prompts)
        for position, prompt in enumerate(event.prompts, event.start):
            task, hash = task_id(event.source, position), xxhash.xxh3_64_intdigest(prompt.packed_tokens)
            fate: Fate = "dead" if prompt.refused else "pending"
            account = Account(task, self.submitted, prompt.origin, hash, fate, prompt.refused)
            account.samples = prompt.sampling.samples if prompt.sampling else None
            self.submitted += self.tasks.setdefault(task, account) is account

    def _accepted(self, event: e.Accepted) -> None:
        result = event.result
        self._expect("accepted group", event.sequence, self.accepted)
        fate: Fate = "filtered" if result.filtered else "ready"
        if account := self._end_lease(Claim(result.group.task, result.lease), fate, result.filtered):
            account.group, account.sequence, account.partial = result.group, event.sequence, ()
            self.accepted += 1
            self._forget(account)

    def _batched(self, event: e.Batched) -> None:
        self._expect("step", event.step, self.step + 1)
        self.step = event.step
        if len(event.groups) != self.policy.groups:
            self.problems.append(f"step {event.step} has {len(event.groups)} groups, not {self.policy.groups}")
        for group in event.groups:
            if account := self._move(group.task, "ready", "trained"):
                account.step = event.step
                if group != account.group:
                    self.problems.append(f"step {event.step} holds a group of {group.task} that was not accepted")
                self._forget(account)

    def _forget(self, account: Account) -> None:
        if account.settled and (account.sequence or 0) < self.compacted:
            del self.tasks[account.task]

    def _end_lease(self, claim: Claim, fate: Fate, reason: str | None = None) -> Account | None:
        if claim.task in self.tasks and self.tasks[claim.task].lease != claim.number:
            self.problems.append(f"task {claim.task} became {fate} under lease {claim.number}, which did not stand")
            return None
        return self._move(claim.task, "leased", fate, reason)

    def _move(self, task: str, before: Fate, after: Fate, reason: str | None = None) -> Account | None:
        account = self.tasks.get(task)
        if account is None or account.fate != before:
            self.problems.append(f"task {task} became {after} while it was {account.fate if account else 'unknown'}")
            return None
        account.fate, account.reason = after, reason
        return account

    def _expect(self, what: str, found: int, expected: int) -> None:
        if found != expected:
            self.problems.append(f"the journal has {what} {found} where {expected} should come")

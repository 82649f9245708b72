"""The whole history of each task, folded from the journal with none of the coordinator's code."""

import xxhash
from msgspec import Struct

from rollbook.schemas import events as e
from rollbook.schemas.records import FATES, Claim, Fate, GroupRef, Policy, Version, task_id


class Account(Struct, gc=False):
    task: str
    origin: str
    prompt_hash: int
    fate: Fate
    reason: str | None = None
    leases: int = 0
    lease: int = 0
    group: GroupRef | None = None  # its newest partial, then its result
    sequence: int | None = None  # once accepted
    step: int | None = None


class Accounts:
    """An event that breaks a rule is noted in `problems` and otherwise passed over."""

    def __init__(self) -> None:
        self.tasks: dict[str, Account] = {}
        self.accepted: list[Account] = []
        self.versions: list[Version] = []
        self.problems: list[str] = []
        self.step = 0
        self.max_lag: float = 0  # the loosest bound ever configured
        self._policy = Policy()
        self._counts: dict[str, int] = {}

    def fates(self) -> dict[Fate, int]:
        counts = dict.fromkeys(FATES, 0)
        for account in self.tasks.values():
            counts[account.fate] += 1
        return counts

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
                    account.group = partial.group
            case e.Released(claim, reason):
                self._end_lease(claim, "pending", reason)
            case e.Died(claim, reason):
                self._end_lease(claim, "dead", reason)
            case e.Retried(tasks):
                for task in tasks:
                    if account := self._move(task, "dead", "pending"):
                        account.group = None  # the queue may drop a retried task's partial
            case e.Accepted():
                self._accepted(event)
            case e.Dropped(task, reason):
                self._move(task, "ready", "stale", reason)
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
                self._policy = policy
                self.max_lag = max(self.max_lag, float("inf") if policy.max_staleness is None else policy.max_staleness)

    def _submitted(self, event: e.Submitted) -> None:
        self._expect(f"position of source {event.source}", event.start, self._counts.get(event.source, 0))
        self._counts[event.source] = event.start + len(event.prompts)
        for position, prompt in enumerate(event.prompts, event.start):
            task, hash = task_id(event.source, position), xxhash.xxh3_64_intdigest(prompt.packed_tokens)
            fate: Fate = "dead" if prompt.refused else "pending"
            self.tasks.setdefault(task, Account(task, prompt.origin, hash, fate, prompt.refused))

    def _accepted(self, event: e.Accepted) -> None:
        result = event.result
        self._expect("accepted group", event.sequence, len(self.accepted))
        fate: Fate = "filtered" if result.filtered else "ready"
        if account := self._end_lease(Claim(result.group.task, result.lease), fate, result.filtered):
            account.group, account.sequence = result.group, event.sequence
            self.accepted.append(account)

    def _batched(self, event: e.Batched) -> None:
        self._expect("step", event.step, self.step + 1)
        self.step = event.step
        if len(event.groups) != self._policy.groups:
            self.problems.append(f"step {event.step} has {len(event.groups)} groups, not {self._policy.groups}")
        for group in event.groups:
            if account := self._move(group.task, "ready", "trained"):
                account.step = event.step
                if group != account.group:
                    self.problems.append(f"step {event.step} holds a group of {group.task} that was not accepted")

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

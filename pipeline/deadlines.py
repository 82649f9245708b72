"""When each lease ends. Times are the coordinator's own, and are never stored."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from rollbook.schemas.records import Claim, Policy


class _Term(Struct):
    begun: float
    heard: float
    moved: float
    progress: int | None = None
    inherited: bool = False  # granted by an earlier coordinator, and not heard of since


class Expiry(NamedTuple):
    claim: Claim
    reason: str
    stuck: bool  # its worker is alive and gets nowhere


class Deadlines:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._terms: dict[Claim, _Term] = {}

    def start(self, claim: Claim, now: float, *, inherited: bool = False) -> None:
        self._terms[claim] = _Term(now, now, now, inherited=inherited)

    def renew(self, claim: Claim, progress: int, now: float) -> None:
        term = self._terms[claim]
        term.heard, term.inherited = now, False
        if progress != term.progress:
            term.progress, term.moved = progress, now

    def end(self, claim: Claim) -> None:
        self._terms.pop(claim, None)

    def inherited(self, claim: Claim) -> bool:
        return self._terms[claim].inherited

    def oldest(self, now: float) -> tuple[Claim, float, float] | None:
        """The lease that was granted first, with its age and the time since it last got on."""
        return next(((claim, now - term.begun, now - term.moved) for claim, term in self._terms.items()), None)

    def expired(self, now: float) -> Iterator[Expiry]:
        policy = self._policy
        for claim, term in list(self._terms.items()):
            if now - term.heard > policy.lease_seconds:
                yield Expiry(claim, f"its worker was silent for {policy.lease_seconds:g} s", stuck=False)
            elif now - term.moved > policy.progress_seconds:
                yield Expiry(claim, f"it made no progress for {policy.progress_seconds:g} s", stuck=True)

"""The one interface to the queue. The coordinator implements it in process, and `infra.rpc` carries it over HTTP.

A reply is sent only once all that it reveals is durable. Any call may be repeated after a lost reply. A call with
`wait` returns as soon as it has something, or empty-handed after that many seconds.
"""

from typing import Protocol

from rollbook.schemas.records import (
    Batch,
    Claim,
    Cursor,
    Lease,
    Page,
    Prompt,
    Receipt,
    Report,
    Result,
    Source,
    Status,
    Version,
)


class Queue(Protocol):
    async def source(self, name: str) -> Source:
        """How far a producer has come."""

    async def submit(self, source: str, start: int, prompts: list[Prompt], cursor: str = "", wait: float = 0) -> Source:
        """Add a source's prompts from position `start` on, with its cursor. Positions already taken are passed over.

        All are taken or, while the queue is full, none. The returned count tells which.
        """

    async def demand(self, exhausted: bool = False, wait: float = 0) -> int:
        """How many more prompts the run can use now. A producer that has no more says so."""

    async def evaluations_due(self, wait: float = 0) -> list[tuple[str, int]]:
        """The evaluation sets that should be submitted now, each with its step."""

    async def evaluate(self, name: str, step: int, prompts: list[Prompt]) -> None:
        """Submit a whole set, even to a full queue. It is passed over unless it is due, so it is taken only once."""

    async def join_worker(self, worker: str) -> None:
        """Free the leases of this worker's earlier processes. Workers are called `NAME/PROCESS`."""

    async def lease(self, worker: str, request: str, limit: int, wait: float = 0) -> list[Lease]:
        """Lease up to `limit` tasks. `request` is a new unique text; repeating it returns the same leases."""

    async def heartbeat(self, progress: list[tuple[Claim, int]]) -> list[Claim]:
        """Keep leases alive, each with a number that changes while work goes on. Returns those that are lost."""

    async def save(self, partials: list[Result]) -> None:
        """Record unfinished groups, for whichever worker holds their tasks next."""

    async def complete(self, results: list[Result]) -> list[Receipt | None]:
        """Offer finished groups. Each gets its first receipt, or None if its lease was lost."""

    async def release(self, claims: list[Claim], reason: str, failed: bool = False) -> None:
        """Give tasks back. If `failed`, that spends one of their attempts."""

    async def retry(self, tasks: list[str] | None = None) -> list[str]:
        """Give these dead tasks, or all, a new set of attempts. Returns those that are pending again.

        An evaluation's can be retried only while its version is the newest and no later batch is recorded.
        """

    async def cursor(self, name: str) -> Cursor:
        """Where a named reader last saved its place; the beginning for a new name."""

    async def read(self, cursor: Cursor, limit: int, wait: float = 0) -> Page:
        """The accepted groups after a cursor, in order of acceptance, whatever became of them."""

    async def save_cursor(self, name: str, cursor: Cursor) -> None:
        """Save a reader's place. It never moves back."""

    async def join_trainer(self, trainer: str) -> None:
        """Become the run's trainer under a new unique name, which fences the one before."""

    async def batch(self, trainer: str, cursor: Cursor, wait: float = 0) -> Batch | None:
        """The batch of the step after the cursor: the recorded one if there is one, or else a new one.

        No new one is recorded until the evaluations of the step before have ended.
        """

    async def starved(self) -> bool:
        """Whether the prompts have run out with too few groups left for a batch, and the last step is evaluated."""

    async def publish(self, trainer: str, version: Version, wait: float = 0) -> bool:
        """Announce a version whose bytes are already durable.

        False means "not yet, call again": it is a second version of a step whose first is being evaluated.
        """

    async def versions(self, after: int = -1, wait: float = 0) -> list[Version]:
        """The recent versions, beginning with an anchor, once there is one with an id above `after`."""

    async def report(self, report: Report) -> None:
        """Say what a role is doing, for `status`."""

    async def engines(self) -> list[Report]:
        """The reports of the engines that are up, each with its address."""

    async def status(self) -> Status: ...

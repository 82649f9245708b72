"""The facts that the journal records. Field order is part of the stored format."""

from msgspec import Struct

from rollbook.schemas.records import Claim, Cursor, GroupRef, Policy, Prompt, Result, Version


class Fact(Struct, frozen=True, tag=True, array_like=True):
    pass


class Created(Fact, frozen=True):
    """Ties a journal that is kept apart from the run's files to those files."""

    run: str
    location: str


class Configured(Fact, frozen=True):
    policy: Policy


class Submitted(Fact, frozen=True):
    source: str
    start: int
    prompts: list[Prompt]
    cursor: str  # for an evaluation, its `Scoring` as JSON


class Leased(Fact, frozen=True):
    worker: str
    request: str
    claims: list[Claim]


class Saved(Fact, frozen=True):
    partial: Result


class Unsaved(Fact, frozen=True):
    """These tasks' partials are gone, so they start again."""

    tasks: list[str]


class Released(Fact, frozen=True):
    claim: Claim
    reason: str
    spent: bool  # whether it cost the task an attempt


class Died(Fact, frozen=True):
    claim: Claim
    reason: str


class Retried(Fact, frozen=True):
    tasks: list[str]


class Accepted(Fact, frozen=True):
    sequence: int
    result: Result


class Dropped(Fact, frozen=True):
    task: str
    reason: str


class Withdrawn(Fact, frozen=True):
    """Pending tasks that will never be run. Their fate is `filtered`."""

    tasks: list[str]
    reason: str


class Batched(Fact, frozen=True):
    step: int
    groups: list[GroupRef]


class TrainerJoined(Fact, frozen=True):
    trainer: str


class Published(Fact, frozen=True):
    version: Version


class CursorSaved(Fact, frozen=True):
    name: str
    cursor: Cursor


Event = (
    Created
    | Configured
    | Submitted
    | Leased
    | Saved
    | Unsaved
    | Released
    | Died
    | Retried
    | Accepted
    | Dropped
    | Withdrawn
    | Batched
    | TrainerJoined
    | Published
    | CursorSaved
)

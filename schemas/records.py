"""What the roles say to the coordinator, and what the journal keeps of it."""

import struct
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct

Fate = Literal["pending", "leased", "ready", "trained", "filtered", "stale", "dead"]
FATES: tuple[Fate, ...] = get_args(Fate)
PARTIALS = "partials"  # the folder of unfinished groups, whose files are deleted once superseded
FinishReason = Literal["stop", "length"]
Stage = Literal[
    "finished", "stopped", "coordinator", "journal", "prompts", "rollout", "selection", "training", "evaluation"
]


class Scoring(Struct, frozen=True):
    """Which pass@k an evaluation gives, and the least reward that passes."""

    k: tuple[int, ...] = (1,)
    pass_reward: float = 1.0


class Schedule(Struct, frozen=True):
    """The sets to evaluate on at step 0, at every so many steps and at the last."""

    sets: tuple[str, ...] = ()
    every: int | None = None
    first: int = 0  # no earlier step is evaluated
    scoring: Scoring = Scoring()


class Policy(Struct, frozen=True):
    """The queue's rules. The defaults describe a plain queue that feeds no trainer."""

    groups: int = 1
    steps: int | None = None
    max_staleness: int | None = None  # None admits tasks without regard to weight versions
    drop_stale: bool = False
    max_attempts: int = 5
    max_pending: int = 65_536
    lease_seconds: float = 30.0
    progress_seconds: float = 1800.0
    max_filtered: int | None = None  # groups that may be filtered while one batch is being filled
    evaluation: Schedule = Schedule()
    trains: bool = True  # if not, no group waits for a batch


class Sampling(Struct, frozen=True):
    """How one task is sampled, in place of the run's own settings."""

    samples: int
    max_new_tokens: int
    temperature: float
    top_p: float


class Prompt(Struct, frozen=True, omit_defaults=True):
    """A task's input."""

    packed_tokens: bytes  # little-endian int32: a ninth of the memory that a list takes
    content: str = "null"  # JSON: the text or messages before the chat template
    label: str = "null"  # JSON
    metadata: str = "{}"  # JSON
    origin: str = ""
    priority: int = 0
    refused: str | None = None  # why the row cannot be used; its task is dead on arrival
    sampling: Sampling | None = None
    evaluation: str | None = None  # set for a task that is to be measured and never trained on

    @property
    def tokens(self) -> list[int]:
        return list(struct.unpack(f"<{len(self.packed_tokens) // 4}i", self.packed_tokens))


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)


def task_id(source: str, position: int) -> str:
    return f"{source}:{position}"


class Source(Struct, frozen=True):
    """How far a producer has come."""

    count: int = 0
    cursor: str = ""  # the producer's own note of where to go on from


class GroupRef(Struct, frozen=True, array_like=True):
    """Where a group's samples are stored."""

    task: str
    pack: str
    hash: str
    row: int
    tokens: int
    since: int  # the step of the weights that sampled its oldest token


class Claim(Struct, frozen=True, array_like=True):
    """Proof of a lease. Numbers are never reused, so an expired lease cannot pass for a later one."""

    task: str
    number: int


class Lease(Struct, frozen=True):
    claim: Claim
    prompt: Prompt
    partial: list[GroupRef]  # its parts, in order
    version: int  # new tokens must come from this version or a later one


class Result(Struct, frozen=True, array_like=True):
    """A group, finished or partial, offered under a lease."""

    lease: int
    group: GroupRef
    filtered: str | None = None  # why a finished group is to be kept but not trained on
    rewards: list[float | None] = []  # of a finished group's rollouts, with None for an error
    part: int = 0  # of a partial: how many of the parts saved before stay. Episodes save only what is new


class Receipt(Struct, frozen=True, array_like=True):
    lease: int
    sequence: int  # the group's place among accepted groups, from 0


class Position(Struct, frozen=True, array_like=True):
    """A place in the journal, with what a reader must know to tell real records from fenced ones."""

    offset: int = 0
    epoch: int = -1
    sequence: int = 0


class Cursor(Struct, frozen=True):
    """A reader's place: how many groups (for a trainer, batches) it has had, and where to look for the next."""

    count: int = 0
    position: Position = Position()


class Page(Struct, frozen=True):
    groups: list[GroupRef]
    cursor: Cursor


class Batch(Struct, frozen=True):
    step: int
    groups: list[GroupRef]
    cursor: Cursor


class Metrics(Struct, frozen=True):
    """What one optimiser step saw."""

    reward: float
    lag: float
    loss: float | None
    clip_fraction: float | None
    mismatch: float | None
    gradient_norm: float | None
    samples: int
    tokens: int
    seconds: float
    skipped: bool = False  # the gradient was not finite, so the weights were left alone
    waited_seconds: float = 0.0  # for its batch
    kl: float | None = None  # from the reference, if there is one


class Stored(Struct, frozen=True):
    name: str
    size: int


class Version(Struct, frozen=True):
    """Published weights. A delta leads here from the version before."""

    id: int
    step: int
    hash: str
    size: int  # bytes of the whole weights
    anchor: Stored | None
    delta: Stored | None
    metrics: Metrics | None = None
    oldest: int = 0  # the files of earlier versions, bar version 0, may be deleted from now on

    def files(self) -> list[str]:
        return [stored.name for stored in (self.anchor, self.delta) if stored]


class Address(Struct, frozen=True):
    """Where a server listens. It is no secret: a caller also needs the run's token."""

    url: str
    instance: str


class Report(Struct, frozen=True):
    """What a role says it is doing. Reports are not durable."""

    role: str
    host: str
    pid: int
    doing: str
    error: str | None = None
    version: int | None = None  # that an engine serves
    address: Address | None = None  # of an engine


class OldestLease(Struct, frozen=True):
    task: str
    worker: str
    seconds: float
    idle_seconds: float  # since it last got on


class LastError(Struct, frozen=True):
    source: str  # a role or a task
    text: str
    seconds_ago: float | None = None  # None if it was before this coordinator's time


class DeadLetter(Struct, frozen=True):
    task: str
    reason: str


class Evaluation(Struct, frozen=True):
    """How one version did on one set. A figure is None if no prompt had enough scored samples for it."""

    name: str
    step: int
    version: int | None
    prompts: int
    dead: int  # prompts that were refused or used up their attempts
    samples: int
    errors: int  # samples that got no reward
    reward: float | None
    pass_at: dict[int, float | None]


class Evaluating(Struct, frozen=True):
    """An evaluation that the run must finish before it goes on."""

    name: str
    step: int
    prompts: int | None = None  # None until it is submitted
    done: int = 0


class Selection(Struct, frozen=True):
    """The groups that were filtered while the next batch was being filled."""

    filtered: int = 0
    budget: int | None = None
    reasons: dict[str, int] = {}  # the most common first
    spent: bool = False  # the budget is used up, and the batch cannot be filled


class Status(Struct, frozen=True):
    live: bool
    step: int  # of the newest version
    steps: int | None
    submitted: int
    accepted: int
    fates: dict[Fate, int]
    failed: int  # tasks that have used up their attempts, ever
    version: Version | None
    stage: Stage
    waiting_for: str
    last_dead: DeadLetter | None
    last_error: LastError | None = None
    oldest_lease: OldestLease | None = None
    roles: list[Report] = []
    reward_errors: int = 0  # accepted samples that got no reward, ever
    selection: Selection = Selection()
    evaluating: list[Evaluating] = []
    evaluations: list[Evaluation] = []  # each set's first and its newest, in the order in which they ended

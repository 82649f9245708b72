"""How groups are generated, scored and selected."""

import tomllib
from typing import Annotated, Any

from msgspec import Meta, field

from rollbook.schemas.config.values import LARGEST, Amount, Count, Natural, Seconds, Section
from rollbook.schemas.errors import InputError

NO_REWARD = "none"  # for episodes that give their own
FIXED = (
    "rollout.samples",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.top_p",
    "reward.name",
    "reward.parts",
    "reward.key",
    "reward.overlong_buffer",
    "reward.overlong_factor",
)


class RolloutConfig(Section, frozen=True):
    samples: Annotated[int, Meta(ge=1, le=4096)] = 8
    max_new_tokens: Count = 256
    temperature: Amount = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    concurrency: Count = 8
    retries: Natural = 2
    save_seconds: Seconds = 5.0
    timeout_seconds: Seconds = 300.0
    outage_seconds: Seconds = 300.0


class Part(Section, frozen=True):
    """One of several rewards."""

    name: str
    weight: Annotated[float, Meta(ge=-LARGEST, le=LARGEST)] = 1.0
    data_source: str | tuple[str, ...] = ()  # patterns; with none it applies to every row
    otherwise: bool = False  # it applies only to rows that no part's `data_source` matches
    options: dict[str, Any] = field(default_factory=dict)
    key: str | None = None
    title: str | None = None


class RewardConfig(Section, frozen=True):
    name: str = "math"
    folder: str | None = None
    processes: Annotated[int, Meta(ge=1, le=256)] = 1
    timeout_seconds: Seconds = 60.0
    parts: tuple[Part, ...] = ()
    key: str | None = None
    conversational: bool | None = None
    url: str | None = None
    requests: Annotated[int, Meta(ge=1, le=4096)] = 32
    retries: Natural = 3
    outage_seconds: Seconds = 300.0
    overlong_buffer: Natural = 0
    overlong_factor: Amount = 1.0


class SelectionConfig(Section, frozen=True):
    hooks: tuple[str, ...] = ()
    filters: tuple[str, ...] = ()
    folder: str | None = None


def parts_from_text(text: str) -> Any:
    try:
        return tomllib.loads(f"parts = {text}")["parts"]
    except (ValueError, RecursionError):
        raise InputError('config key reward.parts must be TOML, like [{name = "math", weight = 0.5}]') from None


def check(rollout: RolloutConfig, reward: RewardConfig, selection: SelectionConfig) -> None:
    if reward.parts and reward.name != RewardConfig().name:
        raise InputError("config keys reward.name and reward.parts cannot both be set; make the name one of the parts")
    if any(part.otherwise and part.data_source for part in reward.parts):
        raise InputError("config key reward.parts: a part cannot have both data_source and otherwise")
    if reward.url and "remote" not in (reward.name, *(part.name for part in reward.parts)):
        raise InputError('config key reward.url is used only by the reward "remote"; set reward.name to that')
    if reward.overlong_buffer > rollout.max_new_tokens:
        raise InputError("config key reward.overlong_buffer cannot be more than rollout.max_new_tokens")
    if rollout.samples == 1 and "equal_rewards" in selection.filters:
        raise InputError("config key selection.filters: equal_rewards would drop every group, as rollout.samples is 1")

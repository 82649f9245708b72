"""How groups are generated, scored and selected."""

from typing import Annotated

from msgspec import Meta

from rollbook.schemas.config.values import Amount, Count, Natural, Seconds, Section

FIXED = (
    "rollout.samples",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.top_p",
    "reward.name",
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


class RewardConfig(Section, frozen=True):
    name: str = "math"
    folder: str | None = None
    processes: Annotated[int, Meta(ge=1, le=256)] = 1
    timeout_seconds: Seconds = 60.0

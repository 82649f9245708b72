"""What a run's `run.json` says of it."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rollbook.schemas.config import Config
from rollbook.schemas.records import Policy

FORMAT = 1


class ModelFacts(Struct, frozen=True):
    source: str  # the folder that version 0 is read from
    hash: str  # of that folder's weights, config and tokenizer
    vocabulary: int
    context: int | None
    stop_tokens: list[int]


NO_MODEL = "unknown"
NO_FACTS = ModelFacts("", "", 2**31 - 1, None, [])


class Stage(Struct, frozen=True):
    last_step: int
    config: Config
    prompts_hash: str | None


class Origin(Struct, frozen=True):
    """What a run's first steps were taken from."""

    kind: Literal["fork", "replay", "import"]
    source: str
    step: int
    groups: int  # how many accepted groups it inherited
    stages: list[Stage]
    run: str | None = None  # the parent's id
    scores: str | None = None  # the parent's scores that took the place of its rewards
    hash: str | None = None  # of the parent's weights at that step


class Manifest(Struct, frozen=True):
    format: int
    id: str  # tells the run from an earlier one at the same place
    config: Config
    model: ModelFacts
    prompts_hash: str | None
    needs_label: bool  # whether the reward cannot do without one
    topics: str | None = None  # the prefix of its Kafka topics, if its journal is on Kafka
    origin: Origin | None = None
    trains: bool = True  # if not, it is a plain queue, with no model

    def policy(self) -> Policy:
        """A fork is evaluated from its fork step on. A replay or an import has no engine for the steps it took."""
        origin = self.origin
        policy = self.config.policy(origin.step + (origin.kind != "fork") if origin else 0)
        return (
            policy if self.trains else replace(policy, steps=None, max_staleness=None, max_filtered=None, trains=False)
        )

    def stage_at(self, step: int) -> Stage:
        """What a step is trained under. Up to the fork point, a fork's settings are its ancestors'."""
        stages = self.origin.stages if self.origin else []
        return next((it for it in stages if step <= it.last_step), Stage(step, self.config, self.prompts_hash))

    def config_at(self, step: int) -> Config:
        return self.stage_at(step).config

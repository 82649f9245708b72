"""What a run's `run.json` says of it."""

from typing import Literal

from msgspec import Struct

from rollbook.schemas.config import Config

FORMAT = 1


class ModelFacts(Struct, frozen=True):
    source: str  # the folder that version 0 is read from
    hash: str  # of that folder's weights, config and tokenizer
    vocabulary: int
    context: int | None
    stop_tokens: list[int]


class Stage(Struct, frozen=True):
    last_step: int
    config: Config


class Origin(Struct, frozen=True):
    """What a run's first steps were taken from."""

    kind: Literal["fork", "replay", "import"]
    source: str
    step: int
    groups: int  # how many accepted groups it inherited
    stages: list[Stage]
    run: str | None = None  # the parent's id
    scores: str | None = None  # the parent's scores that took the place of its rewards


class Manifest(Struct, frozen=True):
    format: int
    id: str  # tells the run from an earlier one at the same place
    config: Config
    model: ModelFacts
    prompts_hash: str | None
    needs_label: bool  # whether the reward cannot do without one
    topics: str | None = None  # the prefix of its Kafka topics, if its journal is on Kafka
    origin: Origin | None = None

    def config_at(self, step: int) -> Config:
        """The settings that a step is trained under. Up to the fork point, a fork's are its ancestors'."""
        stages = self.origin.stages if self.origin else []
        return next((stage.config for stage in stages if step <= stage.last_step), self.config)

"""What a run's `run.json` says of it."""

from msgspec import Struct

from rollbook.schemas.config import Config

FORMAT = 1


class ModelFacts(Struct, frozen=True):
    source: str  # the folder that version 0 is read from
    hash: str  # of that folder's weights, config and tokenizer
    vocabulary: int
    context: int | None
    stop_tokens: list[int]


class Manifest(Struct, frozen=True):
    format: int
    config: Config
    model: ModelFacts
    prompts_hash: str | None
    needs_label: bool  # whether the reward cannot do without one

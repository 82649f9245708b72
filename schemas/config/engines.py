"""What generates the tokens."""

from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import Count, Natural, Precision, Seconds, Section


class EngineConfig(Section, frozen=True):
    kind: Literal["local", "sglang"] = "local"
    count: Annotated[int, Meta(ge=0, le=256)] | None = None
    gpus: tuple[Natural, ...] = ()
    device: str = "auto"
    precision: Precision = "auto"
    threads: Count | None = None
    max_samples: Count = 256
    prefill_tokens: Count = 8192


class SglangConfig(Section, frozen=True):
    urls: tuple[str, ...] = ()
    python: str | None = None
    arguments: str = ""
    in_place: bool = True
    mirrors: str | None = None
    load_seconds: Seconds = 1800.0
    hang_seconds: Seconds = 120.0

"""What generates the tokens."""

from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import Count, Natural, Precision, Seconds, Section, checked_url
from rollbook.schemas.errors import InputError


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


def check(engine: EngineConfig, sglang: SglangConfig, count: int) -> None:
    if engine.kind != "sglang" and (sglang.urls or sglang.python):
        raise InputError('config key engine.kind must be "sglang" when sglang.urls or sglang.python is set')
    if engine.gpus and (not count or len(engine.gpus) % count):
        raise InputError(f"config key engine.gpus: {len(engine.gpus)} cannot be shared by {count} engines")
    if engine.kind == "local" and len(engine.gpus) > count:
        raise InputError("config key engine.gpus: a local engine uses one GPU, so raise engine.count")
    if len({checked_url(url, "each of config key sglang.urls") for url in sglang.urls}) < len(sglang.urls):
        raise InputError("config key sglang.urls names a server twice")

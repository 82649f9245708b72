"""Every setting of a run, and how mistakes in them are reported."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Policy

_LARGEST = 1e38  # keeps out infinity and NaN, and what float32 cannot hold
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Amount = Annotated[float, Meta(ge=0, le=_LARGEST)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Precision = Literal["auto", "float32", "bfloat16"]
_POLICY = Policy()


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PromptsConfig(Section, frozen=True):
    path: str | None = None
    prompt_key: str | None = None
    label_key: str | None = None
    system: str | None = None
    chat: bool = True
    shuffle: bool = True
    epochs: Count | None = None
    max_tokens: Count | None = None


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


class TrainConfig(Section, frozen=True):
    steps: Count = 100
    groups: Count = 4
    learning_rate: Amount = 1e-6
    weight_decay: Amount = 0.0
    clip: Amount = 0.2
    max_gradient_norm: Annotated[float, Meta(gt=0, le=_LARGEST)] = 1.0
    max_staleness: Natural = 0
    drop_stale: bool = False
    micro_batch_tokens: Count = 2048
    checkpoint_every: Count = 10
    keep_checkpoints: Count = 2
    device: str = "auto"
    precision: Precision = "auto"
    threads: Count | None = None


class WeightsConfig(Section, frozen=True):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    anchor_every: Count = 50
    keep: Count | None = None


class QueueConfig(Section, frozen=True):
    max_attempts: Count = _POLICY.max_attempts
    max_pending: Count = _POLICY.max_pending
    lease_seconds: Seconds = _POLICY.lease_seconds
    progress_seconds: Seconds = _POLICY.progress_seconds
    reconnect_seconds: Seconds = 120.0


class SupervisorConfig(Section, frozen=True):
    max_restarts: Natural = 20
    max_dead_in_a_row: Count = 32
    stall_seconds: Seconds = 3600.0
    stop_seconds: Seconds = 30.0


class Config(Section, frozen=True):
    model: str
    seed: Natural = 0
    prompts: PromptsConfig = PromptsConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    engine: EngineConfig = EngineConfig()
    sglang: SglangConfig = SglangConfig()
    train: TrainConfig = TrainConfig()
    weights: WeightsConfig = WeightsConfig()
    queue: QueueConfig = QueueConfig()
    supervisor: SupervisorConfig = SupervisorConfig()

    def policy(self) -> Policy:
        return Policy(
            groups=self.train.groups,
            steps=self.train.steps,
            max_staleness=self.train.max_staleness,
            drop_stale=self.train.drop_stale,
            max_attempts=self.queue.max_attempts,
            max_pending=self.queue.max_pending,
            lease_seconds=self.queue.lease_seconds,
            progress_seconds=self.queue.progress_seconds,
        )

    def own_engines(self) -> int:
        """How many engines `train` starts, besides attaching those of `sglang.urls`."""
        return int(not self.sglang.urls) if self.engine.count is None else self.engine.count

    def flat(self) -> dict[str, Any]:
        return dict(flatten(msgspec.to_builtins(self)))


# What was sampled, and what a recorded batch does to the weights, depend on these. A run keeps them for life.
FIXED_KEYS = (
    "seed",
    "prompts.prompt_key",
    "prompts.label_key",
    "prompts.system",
    "prompts.chat",
    "prompts.shuffle",
    "rollout.samples",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.top_p",
    "reward.name",
    "train.groups",
    "train.learning_rate",
    "train.weight_decay",
    "train.clip",
    "train.max_gradient_norm",
    "weights.dtype",
)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


_DEFAULTS = Config(model="").flat()
KEYS = tuple(_DEFAULTS)


def parse_config(settings: Mapping[str, Any]) -> Config:
    """Build a config from dotted keys. Text is converted to the key's type, as a command line needs."""
    table: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in KEYS:
            raise InputError(f"unknown config key {key}{_suggestion(key)}")
        if isinstance(value, str | None) and isinstance(_DEFAULTS[key], tuple):
            value = re.findall(r"""[^\s,"']+""", (value or "").strip().removeprefix("[").removesuffix("]"))
        section, _, name = key.rpartition(".")
        (table.setdefault(section, {}) if section else table)[name] = value
    if not table.get("model"):
        raise InputError("config key model is missing: give a Hugging Face model name or folder")
    try:
        config = msgspec.convert(table, Config, strict=False)
    except msgspec.ValidationError as error:
        cause, key = re.split(r" - at `\$\.", str(error).removesuffix("`"))
        key, cause = key.partition("[")[0], cause.replace("`", "").replace(", got str", "")
        raise InputError(f"config key {key} cannot be {settings[key]!r}: {cause[0].lower()}{cause[1:]}") from None
    _check_engines(config)
    return config


def _check_engines(config: Config) -> None:
    engine, count = config.engine, config.own_engines()
    if engine.kind != "sglang" and (config.sglang.urls or config.sglang.python):
        raise InputError('config key engine.kind must be "sglang" when sglang.urls or sglang.python is set')
    if engine.gpus and (not count or len(engine.gpus) % count):
        raise InputError(f"config key engine.gpus: {len(engine.gpus)} cannot be shared by {count} engines")
    if engine.kind == "local" and len(engine.gpus) > count:
        raise InputError("config key engine.gpus: a local engine uses one GPU, so raise engine.count")
    if len(set(map(checked_url, config.sglang.urls))) < len(config.sglang.urls):
        raise InputError("config key sglang.urls names a server twice")


def checked_url(url: str, source: str = "each of config key sglang.urls") -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        raise InputError(f"{source} must be like http://HOST:PORT, with no password and no query")
    return url.rstrip("/")


def _suggestion(key: str) -> str:
    name = key.lower().rpartition(".")[2]
    close = [known for known in KEYS if name in known.split(".")] or difflib.get_close_matches(key.lower(), KEYS, 1)
    return f"; did you mean {close[0]}?" if close else ""

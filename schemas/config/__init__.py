"""Every setting of a run, and how mistakes in them are reported."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from rollbook.schemas.config import agent, engines, evaluation, operations, prompts, rollout, train
from rollbook.schemas.config.agent import AgentConfig
from rollbook.schemas.config.engines import EngineConfig, SglangConfig
from rollbook.schemas.config.evaluation import EvaluationConfig
from rollbook.schemas.config.operations import ChartsConfig, KafkaConfig, NetworkConfig, RayConfig, RetentionConfig
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.config.queue import QueueConfig, SupervisorConfig
from rollbook.schemas.config.rollout import RewardConfig, RolloutConfig, SelectionConfig
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.config.train import TrainConfig, WeightsConfig
from rollbook.schemas.config.values import Natural, Section
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Policy


class Config(Section, frozen=True):
    model: str
    seed: Natural = 0
    prompts: PromptsConfig = PromptsConfig()
    rollout: RolloutConfig = RolloutConfig()
    agent: AgentConfig = AgentConfig()
    reward: RewardConfig = RewardConfig()
    selection: SelectionConfig = SelectionConfig()
    sandbox: SandboxConfig = SandboxConfig()
    engine: EngineConfig = EngineConfig()
    sglang: SglangConfig = SglangConfig()
    train: TrainConfig = TrainConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    weights: WeightsConfig = WeightsConfig()
    queue: QueueConfig = QueueConfig()
    supervisor: SupervisorConfig = SupervisorConfig()
    network: NetworkConfig = NetworkConfig()
    kafka: KafkaConfig = KafkaConfig()
    ray: RayConfig = RayConfig()
    charts: ChartsConfig = ChartsConfig()
    retention: RetentionConfig = RetentionConfig()

    def policy(self, evaluate_from: int = 0) -> Policy:
        return Policy(
            groups=self.train.groups,
            steps=self.train.steps,
            max_staleness=self.train.max_staleness,
            drop_stale=self.train.drop_stale,
            max_attempts=self.queue.max_attempts,
            max_pending=self.queue.max_pending,
            lease_seconds=self.queue.lease_seconds,
            progress_seconds=self.queue.progress_seconds,
            max_filtered=self.queue.filter_budget(self.train.groups),
            evaluation=self.evaluation.schedule(evaluate_from),
        )

    def own_engines(self) -> int:
        """How many engines `train` starts, besides attaching those of `sglang.urls`."""
        return int(not self.sglang.urls) if self.engine.count is None else self.engine.count

    def flat(self) -> dict[str, Any]:
        return dict(flatten(msgspec.to_builtins(self)))


# What was sampled, and what a recorded batch does to the weights, depend on these. A run keeps them for life.
FIXED_KEYS = ("seed", *prompts.FIXED, *rollout.FIXED, *agent.FIXED, *train.FIXED, *operations.FIXED)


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
        if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
            raise InputError(f"config key {key} is not UTF-8 text")
        if key == "reward.parts" and isinstance(value, str):
            value = rollout.parts_from_text(value)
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
    prompts.check(config.prompts)
    rollout.check(config.rollout, config.reward, config.selection)
    agent.check(config.agent, config.reward)
    evaluation.check(config.evaluation)
    engines.check(config.engine, config.sglang, config.own_engines())
    operations.check(config.kafka, config.ray, config.engine)
    train.check(config.train)
    return config


def _suggestion(key: str) -> str:
    name = key.lower().rpartition(".")[2]
    close = [known for known in KEYS if name in known.split(".")] or difflib.get_close_matches(key.lower(), KEYS, 1)
    return f"; did you mean {close[0]}?" if close else ""

"""How the model is trained and its weights are published."""

from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import LARGEST, Amount, Count, Natural, Precision, Section

FIXED = (
    "train.groups",
    "train.learning_rate",
    "train.weight_decay",
    "train.clip",
    "train.max_gradient_norm",
    "weights.dtype",
)


class TrainConfig(Section, frozen=True):
    steps: Count = 100
    groups: Count = 4
    learning_rate: Amount = 1e-6
    weight_decay: Amount = 0.0
    clip: Amount = 0.2
    max_gradient_norm: Annotated[float, Meta(gt=0, le=LARGEST)] = 1.0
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
    keep: Count | None = 200

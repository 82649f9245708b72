"""How the model is trained and its weights are published."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import LARGEST, Amount, Count, Natural, Precision, Section, checked_url
from rollbook.schemas.errors import InputError

RENDEZVOUS = "ROLLBOOK_RENDEZVOUS"  # the variable with the file at which the ranks of `train.ranks` meet
LOSSES = ("grpo", "dr_grpo", "dapo", "gspo", "distill")
Average = Literal["tokens", "samples", "constant"]
FIXED = (
    "train.groups",
    "train.learning_rate",
    "train.weight_decay",
    "train.loss",
    "train.average",
    "train.clip",
    "train.clip_high",
    "train.importance_cap",
    "train.kl",
    "train.max_gradient_norm",
    "weights.dtype",
)


class TrainConfig(Section, frozen=True):
    steps: Count = 100
    groups: Count = 4
    learning_rate: Amount = 1e-6
    weight_decay: Amount = 0.0
    loss: str = "grpo"
    folder: str | None = None
    average: Literal["auto", Average] = "auto"
    clip: Amount | None = None
    clip_high: Amount | None = None
    importance_cap: Annotated[float, Meta(ge=1, le=LARGEST)] | None = None
    kl: Amount = 0.0
    reference: str | None = None
    teacher: str | None = None
    max_gradient_norm: Annotated[float, Meta(gt=0, le=LARGEST)] = 1.0
    max_staleness: Natural = 0
    drop_stale: bool = False
    micro_batch_tokens: Count = 2048
    checkpoint_every: Count = 10
    keep_checkpoints: Count = 2
    device: str = "auto"
    precision: Precision = "auto"
    threads: Count | None = None
    ranks: Annotated[int, Meta(ge=1, le=64)] = 1

    def teachers(self) -> dict[str, str]:
        """The other models that are named, by their keys."""
        return {key: it for key, it in (("train.teacher", self.teacher), ("train.reference", self.reference)) if it}


class WeightsConfig(Section, frozen=True):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    anchor_every: Count = 50
    keep: Count | None = 200


def check(train: TrainConfig) -> None:
    if train.loss not in LOSSES and not re.fullmatch(r".+[:.]\w+", train.loss.removesuffix(".py")):
        raise InputError(
            f"config key train.loss cannot be {train.loss!r}: "
            f"it must be {', '.join(LOSSES)}, MODULE:FUNCTION or FILE.py:FUNCTION"
        )
    if train.loss in LOSSES and (train.loss == "distill") != bool(train.teacher):
        raise InputError('config keys train.loss = "distill" and train.teacher go together')
    for key, name in train.teachers().items():
        if "://" in name:
            checked_url(name, f"a URL in config key {key}")

"""Fixed models that give their logprobs of sampled tokens: a teacher, or the reference of a KL term."""

from pathlib import Path
from typing import Protocol

import torch

from rollbook.consumers.models import loading, source
from rollbook.consumers.models.conversion import from_torch
from rollbook.consumers.trainer.teachers.local import Local
from rollbook.consumers.trainer.teachers.served import Served, check_temperature
from rollbook.consumers.trainer.teachers.vocabulary import Batches, Speller, Vocabulary
from rollbook.schemas.config import Config


class Teacher(Protocol):
    def score(self, batches: Batches, temperature: float) -> list[torch.Tensor]:
        """For each micro-batch, the logprob of every response token."""


def load(key: str, name: str, config: Config, student: Path, device: torch.device, *, sharded: bool) -> Teacher:
    """`name`, the value of config key `key`, is a model or an SGLang server's URL."""
    vocabulary = Vocabulary(key, student)
    if is_url(name):
        return Served(name.rstrip("/"), vocabulary, config, device)
    folder = source.locate(name, key)
    weights = {own: from_torch(tensor) for own, tensor in loading.read_source(folder, "auto", key).items()}
    return Local(folder, weights, config.train.precision, device, sharded=sharded, vocabulary=vocabulary)


def is_url(name: str) -> bool:
    return "://" in name


def check(config: Config, student: Path) -> None:
    """What can be known of the teachers without their weights, and without their servers being up."""
    for key, name in config.train.teachers().items():
        if is_url(name):
            check_temperature(key, config.rollout.temperature)
            continue
        vocabulary = Vocabulary(key, student)
        ids = vocabulary.tokenizer.encode("The 12 quick foxes, in 2 lines:\nA = b + c.", add_special_tokens=False)
        vocabulary.compare(ids, Speller(key, source.locate(name, key))(ids))

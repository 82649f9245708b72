"""Which prompt sets a run is measured on, how often, and how they are sampled."""

import re
from pathlib import PurePath
from typing import Annotated

from msgspec import Meta

from rollbook.schemas.config.rollout import RolloutConfig
from rollbook.schemas.config.values import LARGEST, Amount, Count, Section
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Sampling, Schedule, Scoring

_Samples = Annotated[int, Meta(ge=1, le=4096)]
_NAME_LENGTH = 64
_NAMED = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)


class EvaluationConfig(Section, frozen=True):
    sets: Annotated[tuple[str, ...], Meta(max_length=64)] = ()
    folder: str | None = None
    every: Count | None = 10
    limit: Count | None = None
    samples: _Samples | None = None
    k: Annotated[tuple[_Samples, ...], Meta(max_length=64)] = ()
    pass_reward: Annotated[float, Meta(ge=-LARGEST, le=LARGEST)] = 1.0
    max_new_tokens: Count | None = None
    temperature: Amount | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    prompt_key: str | None = None
    label_key: str | None = None

    def paths(self) -> dict[str, str]:
        """Each set's file, by the set's name."""
        return {name: str(PurePath(self.folder or "", path)) for name, path in map(_name_and_path, self.sets)}

    def sampling(self, rollout: RolloutConfig) -> Sampling:
        return Sampling(
            self._samples(),
            self.max_new_tokens or rollout.max_new_tokens,
            rollout.temperature if self.temperature is None else self.temperature,
            self.top_p or rollout.top_p,
        )

    def scoring(self) -> Scoring:
        return Scoring(tuple(sorted(set(self.k or (1, self._samples())))), self.pass_reward)

    def schedule(self, first: int) -> Schedule:
        return Schedule(tuple(self.paths()), self.every, first, self.scoring()) if self.sets else Schedule()

    def _samples(self) -> int:
        return self.samples or max(self.k, default=1)


def check(config: EvaluationConfig) -> None:
    names = set()
    for entry in config.sets:
        name, path = _name_and_path(entry)
        if not path or not 0 < len(name) <= _NAME_LENGTH:
            raise InputError(
                f"config key evaluation.sets cannot hold {entry!r}: "
                f"give FILE or NAME=FILE, with a name of at most {_NAME_LENGTH} characters"
            )
        if name in names:
            raise InputError(f"config key evaluation.sets has two sets called {name}; name them, as NAME=FILE")
        names.add(name)
    if config.samples and max(config.k, default=1) > config.samples:
        raise InputError(
            f"config key evaluation.k cannot hold {max(config.k)}: "
            f"pass@k needs k samples of each prompt, and evaluation.samples is {config.samples}"
        )


def _name_and_path(entry: str) -> tuple[str, str]:
    if named := _NAMED.fullmatch(entry):
        return named[1], named[2]
    return re.sub(r"[^\w-]", "_", PurePath(entry).name.partition(".")[0]), entry

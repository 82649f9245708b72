"""The arithmetic of an evaluation, and the names of its tasks. An error is never counted as a reward."""

from collections.abc import Sequence
from math import prod

from msgspec import Struct, field

from rollbook.schemas.records import Evaluation, Scoring

PREFIX = "eval-"  # of the source of every evaluation task, and of no other


def source_of(name: str, step: int) -> str:
    return f"{PREFIX}{name}-{step}"


def name_and_step(source: str) -> tuple[str, int]:
    name, _, step = source.removeprefix(PREFIX).rpartition("-")
    return name, int(step)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed. It is unbiased."""
    if samples - passed < k:
        return 1.0
    return 1 - prod((samples - passed - drawn) / (samples - drawn) for drawn in range(k))


class _Mean(Struct, array_like=True):
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total, self.count = self.total + value, self.count + 1

    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class Tally(Struct):
    """One evaluation's running sums. Every prompt has the same weight, however many of its samples were scored."""

    name: str
    step: int
    version: int | None
    prompts: int
    scoring: Scoring
    done: int = 0
    dead: int = 0
    withdrawn: int = 0
    samples: int = 0
    errors: int = 0
    reward: _Mean = field(default_factory=_Mean)
    passes: dict[int, _Mean] = {}

    def add(self, rewards: Sequence[float | None]) -> None:
        """Count one prompt's samples. None stands for an error."""
        scored = [reward for reward in rewards if reward is not None]
        self.done, self.samples = self.done + 1, self.samples + len(rewards)
        self.errors += len(rewards) - len(scored)
        if scored:
            self.reward.add(sum(scored) / len(scored))
        passed = sum(reward >= self.scoring.pass_reward for reward in scored)
        for k in self.scoring.k:
            if k <= len(scored):
                self.passes.setdefault(k, _Mean()).add(pass_at_k(len(scored), passed, k))

    @property
    def left(self) -> int:
        return self.prompts - self.done - self.dead - self.withdrawn

    def result(self) -> Evaluation:
        return Evaluation(
            name=self.name,
            step=self.step,
            version=self.version,
            prompts=self.prompts,
            dead=self.dead,
            samples=self.samples,
            errors=self.errors,
            reward=self.reward.value(),
            pass_at={k: self.passes.get(k, _Mean()).value() for k in self.scoring.k},
        )

"""What is stored of an episode besides its tokens and messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, json
from msgspec.structs import replace

if TYPE_CHECKING:  # the processes that run rewards need neither NumPy nor Arrow
    from rollbook.schemas.samples import Group, Sample

Status = Literal["done", "failed", "timeout", "limit"]


class StageRecord(Struct, frozen=True):
    name: str
    status: Status
    seconds: float
    error: str | None = None


class Summary(Struct, frozen=True):
    """The `episode` column."""

    turns: int = 0
    prompt_messages: int = 0  # how many of its last sample's messages came before the first reply
    stages: list[StageRecord] = []
    restarts: list[str] = []  # why it began again, each time
    error: str | None = None  # why it cannot be scored
    reward: float | None = None  # that its environment or its function gave
    output: str = ""  # the end of what its command printed
    files: dict[str, str] = {}  # collected from its folder
    state: dict[str, Any] = {}  # its environment's public attributes, or what its function noted


_NONE = Summary()
_DECODER = json.Decoder(Summary)


def summary_of(text: str | None) -> Summary:
    return _NONE if text is None else _DECODER.decode(text)


def with_reward_stage(group: Group) -> Group:
    """The scored group, with the scoring among the stages of each episode that got so far."""

    def staged(sample: Sample) -> Sample:
        summary = summary_of(sample.episode)
        stage = StageRecord(
            "reward", "failed" if sample.error else "done", round(group.reward_seconds, 3), sample.error
        )
        text = json.encode(replace(summary, stages=[*summary.stages, stage])).decode()
        return sample if summary.error else replace(sample, episode=text)

    return replace(group, samples=list(map(staged, group.samples))) if group.samples[0].episode else group


def like(verdict: Sample, rollout: Sequence[Sample]) -> list[Sample]:
    """A rollout's samples, once its last has been judged: the others get the same reward."""
    same = {"reward": verdict.reward, "error": verdict.error, "details": verdict.details}
    return [*(replace(sample, **same) for sample in rollout[:-1]), verdict]

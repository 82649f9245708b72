"""Decides what of a scored group is trained on: hooks judge each sample, and then filters the whole."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain

import msgspec
from msgspec.structs import replace

from rollbook.consumers.rewards.graders import Graders, graders
from rollbook.consumers.rewards.messages import Function, Outcome
from rollbook.consumers.rewards.waiting import Watch
from rollbook.schemas.config.rollout import RewardConfig, SelectionConfig
from rollbook.schemas.episodes import like
from rollbook.schemas.samples import Group, MaskSpan, Sample


class FilterError(Exception):
    """A filter failed, so nobody knows whether the group should be trained on."""


class Selector:
    def __init__(self, config: SelectionConfig, processes: Graders) -> None:
        self._config, self._processes = config, processes

    async def select(self, group: Group, watch: Watch) -> tuple[Group, str | None]:
        """The group as the hooks leave it, and the reason if it is filtered. Samples with no reward are not shown."""
        for number, name in enumerate(self._config.hooks):
            if scored := _scored(group):
                found = await self._processes.run(number, group, scored, watch)
                hooked = dict(zip(scored, found, strict=True))
                rollouts = (_hooked(it, name, hooked[it[-1]]) if it[-1] in hooked else it for it in group.rollouts())
                group = replace(group, samples=list(chain.from_iterable(rollouts)))
        if not (scored := _scored(group)):
            return group, None
        if self._config.hooks and all(drops := [msgspec.json.decode(it.details).get("dropped") for it in scored]):
            name, reason = next(iter(drops[0].items()))
            return group, f"{name}: every sample was dropped: {reason}"
        for number, name in enumerate(self._config.filters, len(self._config.hooks)):
            [outcome, *_] = await self._processes.run(number, group, scored, watch)
            if outcome.error:
                raise FilterError(f"the filter {name} {outcome.error}")
            if outcome.dropped:
                return group, f"{name}: {outcome.dropped}"
        return group, None


def _scored(group: Group) -> list[Sample]:
    return [samples[-1] for samples in group.rollouts() if samples[-1].reward is not None]


def _hooked(rollout: list[Sample], name: str, outcome: Outcome) -> list[Sample]:
    """A dropped sample keeps its reward, and so its place in the baseline, but none of its tokens is trained on."""
    sample = rollout[-1]
    if outcome.error:
        return like(replace(sample, reward=None, error=f"the hook {name} {outcome.error}"), rollout)
    details = msgspec.json.decode(sample.details)
    if outcome.value is not None and outcome.value != sample.reward:
        details.setdefault("reward_before", {})[name] = sample.reward
        sample = replace(sample, reward=outcome.value)
    if outcome.dropped:
        details.setdefault("dropped", {})[name] = outcome.dropped
    judged = like(replace(sample, details=msgspec.json.encode(details).decode()), rollout)
    return [replace(it, mask=[MaskSpan(False, len(it.tokens))]) for it in judged] if outcome.dropped else judged


@asynccontextmanager
async def selector(config: SelectionConfig, reward: RewardConfig) -> AsyncIterator[Selector]:
    """Hooks and filters run in processes of their own, as many as the reward's and with its deadlines."""
    hooks = [("selection.hooks", Function("hook", name)) for name in config.hooks]
    filters = [("selection.filters", Function("filter", name)) for name in config.filters]
    async with graders(hooks + filters, config.folder, reward) as processes:
        yield Selector(config, processes)

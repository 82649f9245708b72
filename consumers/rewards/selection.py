"""Decides what of a scored group is trained on: hooks judge each sample, and then filters the whole."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from msgspec.structs import replace

from rollbook.consumers.rewards.graders import Graders, graders
from rollbook.consumers.rewards.messages import Function, Outcome
from rollbook.consumers.rewards.waiting import Watch
from rollbook.schemas.config.rollout import RewardConfig, SelectionConfig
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
                hooked = {it.index: _hooked(it, name, outcome) for it, outcome in zip(scored, found, strict=True)}
                group = replace(group, samples=[hooked.get(sample.index, sample) for sample in group.samples])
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
    return [sample for sample in group.samples if sample.reward is not None]


def _hooked(sample: Sample, name: str, outcome: Outcome) -> Sample:
    """A dropped sample keeps its reward, and so its place in the baseline, but none of its tokens is trained on."""
    if outcome.error:
        return replace(sample, reward=None, error=f"the hook {name} {outcome.error}")
    details = msgspec.json.decode(sample.details)
    if outcome.value is not None and outcome.value != sample.reward:
        details.setdefault("reward_before", {})[name] = sample.reward
        sample = replace(sample, reward=outcome.value)
    if outcome.dropped:
        details.setdefault("dropped", {})[name] = outcome.dropped
        sample = replace(sample, mask=[MaskSpan(False, len(sample.tokens))])
    return replace(sample, details=msgspec.json.encode(details).decode())


@asynccontextmanager
async def selector(config: SelectionConfig, reward: RewardConfig) -> AsyncIterator[Selector]:
    """Hooks and filters run in processes of their own, as many as the reward's and with its deadlines."""
    hooks = [("selection.hooks", Function("hook", name)) for name in config.hooks]
    filters = [("selection.filters", Function("filter", name)) for name in config.filters]
    async with graders(hooks + filters, config.folder, reward) as processes:
        yield Selector(config, processes)

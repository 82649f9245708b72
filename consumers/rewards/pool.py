"""A sample's reward: the weighted sum of the parts that apply to its row. If one fails it has none, and an error."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from rollbook.consumers.rewards.graders import Graders, graders
from rollbook.consumers.rewards.messages import UNIT_TESTS, Function, Outcome
from rollbook.consumers.rewards.waiting import Watch, together
from rollbook.schemas.config.rollout import NO_REWARD, Part, RewardConfig
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.config.values import checked_url
from rollbook.schemas.episodes import like, summary_of
from rollbook.schemas.errors import InputError
from rollbook.schemas.samples import Group, Sample

_OVERLONG, _OWN = "overlong", "episode"
_SANDBOX = SandboxConfig()


class Scorer(Protocol):
    async def score(self, group: Group, limit: int | None, watch: Watch) -> Group:
        """The group with a reward or an error on each sample, or `UnavailableError` after too long an outage.

        `limit` is the most tokens that a sample could have had. With None there is no over-long penalty.
        """


class _Term(NamedTuple):
    title: str
    part: Part
    run: Callable[[Group, Watch], Awaitable[list[Outcome]]]
    needs_label: bool


class _Row(msgspec.Struct):
    data_source: Any = None


class RewardPool:
    """Implements `Scorer`."""

    def __init__(self, terms: Sequence[_Term], config: RewardConfig, max_new_tokens: int | None) -> None:
        self._terms, self._config, self._max_new_tokens = terms, config, max_new_tokens
        self._routed = any(term.part.data_source for term in terms)
        always = [term for term in terms if not term.part.data_source and not term.part.otherwise]
        self.needs_label = any(term.needs_label for term in always) or {term.needs_label for term in terms} == {True}

    async def rescore(self, group: Group, watch: Watch = lambda outage: None) -> Group:
        """The group with each sample's reward, error and details set anew."""
        if self._config.overlong_buffer and self._max_new_tokens is None:
            raise InputError("config key reward.overlong_buffer needs the limit that the samples were made under")
        return await self.score(group, self._max_new_tokens, watch)

    async def score(self, group: Group, limit: int | None, watch: Watch) -> Group:
        source = msgspec.json.decode(group.metadata, type=_Row).data_source if self._routed else None
        terms = self._applying(source)
        rollouts = group.rollouts()
        summaries = [summary_of(samples[-1].episode) for samples in rollouts]
        unfit = None if terms or not self._terms else f"no part of reward.parts is for the data_source {source!r:.60}"
        judged = [samples[-1] for samples, summary in zip(rollouts, summaries, strict=True) if not summary.error]
        found = await together(term.run(replace(group, samples=judged), watch) for term in terms if judged)
        outcomes, scored = zip(*found, strict=True), []
        for samples, summary in zip(rollouts, summaries, strict=True):
            if error := summary.error or (unfit if summary.reward is None else None):
                verdict = replace(samples[-1], reward=None, error=error, details="{}")
            else:
                verdict = self._sum(samples[-1], terms, next(outcomes, ()), summary.reward, limit)
            scored += like(verdict, samples)
        return replace(group, samples=scored)

    def _applying(self, source: Any) -> list[_Term]:
        def matches(part: Part) -> bool:
            patterns = [part.data_source] if isinstance(part.data_source, str) else part.data_source
            return source is not None and any(str(source) == it or fnmatchcase(str(source), it) for it in patterns)

        claimed = any(matches(term.part) for term in self._terms)
        return [
            term
            for term in self._terms
            if (matches(term.part) if term.part.data_source else not (term.part.otherwise and claimed))
        ]

    def _sum(
        self, sample: Sample, terms: Sequence[_Term], found: Sequence[Outcome], own: float | None, limit: int | None
    ) -> Sample:
        pairs = list(zip(terms, found, strict=True))
        values = {term.title: it.value for term, it in pairs if it.value is not None}
        errors = [f"the reward{self._which(term)} {it.error}" for term, it in pairs if it.error]
        if own is not None:
            values[_OWN] = own
        if not errors and not values:
            errors.append("the reward returned None, so none applies" if terms else "its episode gave no reward")
        reward = sum(term.part.weight * it.value for term, it in pairs if it.value is not None) + (own or 0.0)
        if self._config.overlong_buffer and limit is not None:
            if not len(sample.tokens):
                errors.append("the over-long penalty needs the response's tokens")
            values[_OVERLONG] = self._penalty(len(sample.tokens), limit)
            reward += values[_OVERLONG]
        extras = {term.title: it.extras for term, it in pairs if it.extras}
        details = msgspec.json.encode({"rewards": values} | ({"extras": extras} if extras else {})).decode()
        return replace(sample, reward=None if errors else reward, error="; ".join(errors) or None, details=details)

    def _penalty(self, length: int, limit: int) -> float:
        """DAPO's: nothing until the buffer, then falling evenly to minus the factor at the limit."""
        buffer = min(self._config.overlong_buffer, limit)
        return min(0.0, -(length - (limit - buffer)) / buffer * self._config.overlong_factor)

    def _which(self, term: _Term) -> str:
        return f" {term.title}" if len(self._terms) > 1 else ""


@asynccontextmanager
async def reward_pool(
    config: RewardConfig,
    *,
    max_new_tokens: int | None = None,
    sandbox: SandboxConfig = _SANDBOX,
    hidden: Sequence[str | Path] = (),
) -> AsyncIterator[RewardPool]:
    """`rescore` works out the over-long penalty by `max_new_tokens`. Tested code cannot see `hidden`."""
    key = "reward.parts" if config.parts else "reward.name"
    parts = [replace(part, key=part.key or config.key) for part in config.parts or [Part(config.name)]]
    parts = [part for part in parts if part.name != NO_REWARD]
    urls = [_url(part, key, config) for part in parts]
    local = [index for index, url in enumerate(urls) if not url and parts[index].name != UNIT_TESTS]
    functions = [(key, Function("reward", parts[n].name, parts[n].options, parts[n].key)) for n in local]
    async with AsyncExitStack() as stack:
        processes = await stack.enter_async_context(graders(functions, config.folder, config))
        terms = []
        for index, (title, part, url) in enumerate(zip(_titles(parts, config), parts, urls, strict=True)):
            if url:
                from rollbook.consumers.rewards.remote import remote  # its HTTP client is slow to import

                service = await stack.enter_async_context(remote(url, part, config))
                terms.append(_Term(title, part, service.run, needs_label=False))
            elif part.name == UNIT_TESTS:
                from rollbook.consumers.rewards.programs.reward import unit_tests  # the sandbox is Linux's alone

                terms.append(_Term(title, part, (await unit_tests(sandbox, hidden, part.options)).run, True))
            else:
                number = local.index(index)
                run = partial(_in_process, processes, number)
                terms.append(_Term(title, part, run, processes.traits[number].needs_label))
        yield RewardPool(terms, config, max_new_tokens)


async def _in_process(processes: Graders, function: int, group: Group, watch: Watch) -> list[Outcome]:
    return await processes.run(function, group, group.samples, watch)


def _url(part: Part, key: str, config: RewardConfig) -> str | None:
    if part.name == "remote" and not config.url:
        raise InputError('the reward "remote" needs config key reward.url')
    url, key = (config.url, "reward.url") if part.name == "remote" else (part.name, key)
    if not url or (part.name != "remote" and "://" not in url):
        return None
    checked_url(url, f"config key {key}")
    return url


def _titles(parts: Sequence[Part], config: RewardConfig) -> list[str]:
    """The names that the parts are stored under. One that is taken gets a number."""
    titles = [_OWN, _OVERLONG] if config.overlong_buffer else [_OWN]
    for part in parts:
        base = title = part.title or part.name
        count = 1
        while title in titles:
            count += 1
            title = f"{base}#{count}"
        titles.append(title)
    return titles[len(titles) - len(parts) :]

"""Forks and replays: what they may change of their parent's config, and how their first steps are handed over."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
from msgspec.structs import replace

from rollbook import preparation
from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import moment, scores, tallies, topics
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.forking import Heritage, Rescore
from rollbook.pipeline.founding import found
from rollbook.producers.producer import FILE_SOURCE, FOLLOWED_PREFIX, TOPIC_PREFIX
from rollbook.schemas import tables
from rollbook.schemas.config import FIXED_KEYS, Config, parse_config
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.events import Event
from rollbook.schemas.manifest import Manifest, Origin, Stage
from rollbook.schemas.records import Version

_OF_THE_WEIGHTS = ("model", "weights.dtype")
_TRIES = 3  # a live parent may delete a file between our reading of its journal and our taking the file


def fork(parent: RunFolder, out: RunFolder, step: int, overrides: Mapping[str, Any]) -> None:
    before = parent.manifest()
    if "reward.name" in overrides or "reward.parts" in overrides:  # another reward, in place of all of the old one
        overrides = {"reward.name": RewardConfig().name, "reward.parts": None, "reward.url": None, **overrides}
    config = _changed(before.config, overrides, _OF_THE_WEIGHTS, "a fork goes on from its parent's weights")
    if config.train.steps < step:
        raise InputError(f"config key train.steps is {config.train.steps}, which is before the fork at step {step}")
    changed = _differences(before.config, config)
    manifest = replace(before, config=config)
    if any(key.startswith("prompts.") for key in overrides):
        manifest = replace(manifest, prompts_hash=preparation.prompts_hash(config))
    if any(key.startswith(("reward.", "selection.")) for key in changed):
        manifest = replace(manifest, needs_label=preparation.needs_label(config))
    origin = Origin("fork", parent.location, step, 0, _stages(before, step), before.id)
    _descend(parent, out, manifest, origin, _accounts(parent).versions)


def replay(parent: RunFolder, out: RunFolder, overrides: Mapping[str, Any], scored: str | None) -> None:
    """Make the run, unless it is there already from the same call."""
    before = parent.manifest()
    accounts = _accounts(parent)
    if not (recorded := accounts.step):
        raise InputError(f"{parent.location} has recorded no batch to replay")
    kept = [key for key in FIXED_KEYS if key.startswith(("prompts.", "rollout.", "reward.", "train.groups"))]
    why = "a replay trains on the recorded samples, so use `rollbook fork`, or `rescore` for another reward"
    config = _changed(before.config, {"train.steps": recorded, **overrides}, (*_OF_THE_WEIGHTS, *kept), why)
    if config.train.steps > recorded:
        raise InputError(f"config key train.steps is {config.train.steps}, and the run has recorded {recorded} batches")
    if scored:
        config = replace(config, reward=scores.recipe(parent.store, scored).reward)
    step = config.train.steps
    stages = [replace(it, config=parse_config(it.config.flat() | dict(overrides))) for it in _stages(before, step)]
    if out.exists():
        there = out.manifest()
        origin = there.origin
        if not origin or (origin.kind, origin.run, origin.scores) != ("replay", before.id, scored):
            raise InputError(f"{out.location} is another run; choose a new folder")
        if set(_differences(there.config, config)) & {*FIXED_KEYS, *overrides}:
            raise InputError(f"{out.location} is a replay with other settings; choose a new folder")
        return
    origin = Origin("replay", parent.location, step, 0, stages, before.id, scored)
    _descend(parent, out, replace(before, config=config), origin, accounts.versions)


def _accounts(parent: RunFolder) -> Accounts:
    with parent.log() as log:
        return moment.capture(parent.store, log).accounts


def _descend(parent: RunFolder, out: RunFolder, manifest: Manifest, origin: Origin, published: list[Version]) -> None:
    if f"{out.location}/".startswith(f"{parent.location}/"):
        raise InputError(f"{out.location} lies inside {parent.location}; a new run needs a place of its own")
    preparation.check_training(manifest.config, parent.model)
    rescore = _rescorer(parent.store, origin.scores) if origin.scores else None
    fresh_prompts, earlier = _reads_other_prompts(origin.stages[-1], manifest), parent.manifest().origin

    def withdraw(task: str) -> str | None:
        if task.startswith(tallies.PREFIX):
            return "evaluation: left unfinished at the fork"
        return "the fork reads other prompts" if fresh_prompts else None

    def rewind(source: str) -> bool:
        of_files = source == FILE_SOURCE or source.startswith(FOLLOWED_PREFIX)
        return source.startswith(TOPIC_PREFIX) or (fresh_prompts and of_files)

    def fill(store: Store) -> Iterable[Event]:
        heritage.share(store, weights=origin.kind == "fork", rescore=rescore)
        return heritage.events(withdraw, rewind)

    manifest = replace(manifest, id=secrets.token_hex(8), topics=topics.prefix_for(out, manifest.config.kafka))
    for tries_left in reversed(range(_TRIES)):
        with parent.log() as log:
            reached = published[-1].step if published else 0
            if origin.kind == "fork" and not (published and 0 <= origin.step <= reached):
                raise InputError(f"there is no step {origin.step} to fork from: the run has published up to {reached}")
            heritage = Heritage(
                parent.store, log, origin.step, published, bool(earlier and origin.step <= earlier.step)
            )
            known = replace(origin, groups=len(heritage.groups), hash=heritage.last.hash if heritage.last else None)
            try:
                return found(out, replace(manifest, origin=known), fill)
            except MissingError:
                if not tries_left or manifest.topics:
                    raise
        published = _accounts(parent).versions
    return None


def _reads_other_prompts(then: Stage, now: Manifest) -> bool:
    """Whether the tasks that were pending at the fork point, and the producer's place, mean nothing to the new run."""
    keys = {key for key in FIXED_KEYS if key.startswith("prompts.")}
    if now.config.prompts.follow:
        keys.add("prompts.path")
    elif now.config.prompts.shuffle and now.config.prompts.path:
        keys.add("seed")
    return then.prompts_hash != now.prompts_hash or not keys.isdisjoint(_differences(then.config, now.config))


def _changed(config: Config, overrides: Mapping[str, Any], fixed: Sequence[str], why: str) -> Config:
    changed = parse_config(config.flat() | {"kafka.prefix": None, **overrides})
    if refused := [key for key in _differences(config, changed) if key in fixed]:
        raise InputError(f"config key {refused[0]} cannot change: {why}")
    return changed


def _differences(one: Config, other: Config) -> list[str]:
    theirs = other.flat()
    return [key for key, value in one.flat().items() if value != theirs[key]]


def _stages(parent: Manifest, step: int) -> list[Stage]:
    earlier = [stage for stage in (parent.origin.stages if parent.origin else []) if stage.last_step < step]
    return [*earlier, replace(parent.stage_at(step), last_step=step)]


def _rescorer(store: Store, name: str) -> Rescore:
    known = scores.frame(store, name).collect()

    def rescore(accounts: Sequence[Account], groups: pa.RecordBatch) -> pa.RecordBatch:
        rows = tables.flatten(groups, moment.fates(accounts), [*tables.PACKED, "sequence"])
        keys = pl.DataFrame(rows.select(["sequence", "sample_index"]))
        near = known.filter(pl.col("sequence").is_between(accounts[0].sequence, accounts[-1].sequence))
        scored = keys.join(near, keys.columns, maintain_order="left")
        if len(scored) != len(rows):
            raise InputError(f"the scores {name} do not cover every sample yet; run `rollbook rescore` again")
        for column in ("reward", "error", "details"):
            rows = rows.set_column(rows.column_names.index(column), column, scored[column].to_arrow())
        return tables.regroup(rows)

    return rescore

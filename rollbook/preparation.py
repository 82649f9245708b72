"""Checks a config against its inputs and its run before anything is started, and creates or updates the run."""

import logging
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from rollbook.consumers.engines.sglang import launcher
from rollbook.consumers.models import source
from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rewards.selection import selector
from rollbook.infra import extras
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import names
from rollbook.pipeline import snapshots, topics
from rollbook.pipeline.folder import MODEL, RunFolder
from rollbook.producers import evaluation, sources
from rollbook.producers.intake import Intake
from rollbook.producers.survey import look_over
from rollbook.schemas.config import FIXED_KEYS, Config
from rollbook.schemas.config.train import LOSSES
from rollbook.schemas.errors import InputError, printable
from rollbook.schemas.manifest import FORMAT, Manifest
from rollbook.schemas.records import Prompt

logger = logging.getLogger(__name__)


class Plan(NamedTuple):
    manifest: Manifest
    model: Path | None  # for a new run, the config and tokenizer to copy in
    first_prompts: list[Prompt]


@contextmanager
def plan(folder: RunFolder, config: Config) -> Iterator[Plan]:
    """Everything that can be checked, with nothing written to the run."""
    if config.engine.kind == "sglang" and config.own_engines():
        launcher.check(config)
    for extra, wanted, key in (
        ("ray", config.ray.address, "ray.address"),
        ("tensorboard", config.charts.tensorboard, "charts.tensorboard"),
        ("wandb", config.charts.wandb, "charts.wandb"),
    ):
        if wanted:
            extras.require(extra, f"config key {key}")
    if folder.exists():
        manifest = _revise(folder, config)
        check_training(config, folder.model)
        check_agent(manifest, folder.model)
        if config.evaluation.sets:
            evaluation.load(source.run_tokenizer(folder.model), manifest)
        yield Plan(manifest, None, [])
        return
    if not folder.is_vacant():
        raise InputError(f"{folder.location} is neither a run nor an empty folder; choose another with --run")
    prompts = sources.open_sources(config.prompts) if _has_fixed_prompts(config) else []
    notices = [it for one in prompts for it in (*one.notices, *look_over(one.in_order(), one.name, config.prompts))]
    labelled, prefix = needs_label(config), topics.prefix_for(folder, config.kafka)
    with tempfile.TemporaryDirectory(prefix="rollbook-") as scratch:
        facts = source.adopt(source.locate(config.model), Path(scratch), config.prompts)
        manifest = Manifest(FORMAT, secrets.token_hex(8), config, facts, prompts_hash(config), labelled, prefix)
        if prefix:
            topics.ensure(manifest, create=False)
        check_training(config, Path(scratch))
        check_agent(manifest, Path(scratch))
        intake = Intake(tokenizer := source.run_tokenizer(Path(scratch)), manifest)
        evaluation.load(tokenizer, manifest)
        first = [prompt for one in prompts for prompt in intake.try_out(one.in_order(), one.name)]
        if refused := [prompt.refused for prompt in first if prompt.refused]:
            notices.append(f"{len(refused)} of the first {len(first)} rows cannot be used. {refused[0]}")
        for notice in notices + intake.notices:
            logger.warning("notice: %s", printable(notice))
        yield Plan(manifest, Path(scratch), first)


def carry_out(folder: RunFolder, plan: Plan) -> None:
    """The manifest comes last, since it is what makes the folder a run."""
    if plan.model:
        if folder.exists():
            raise InputError(f"another process has just created {folder.location}; run this again to go on with it")
        if plan.manifest.topics:
            topics.begin_journal(folder, plan.manifest)
        else:
            SqliteLog.create(folder.journal)
        for name in names(folder.store, MODEL):
            folder.store.delete(name)
        for path in plan.model.rglob("*"):
            if path.is_file():
                folder.store.put(f"{MODEL}/{path.relative_to(plan.model)}", [path.read_bytes()])
    elif plan.manifest.topics:
        topics.ensure(plan.manifest, create=True)
    folder.write_manifest(plan.manifest)


def _revise(folder: RunFolder, config: Config) -> Manifest:
    manifest = folder.manifest()
    if not manifest.trains:
        raise InputError(f"{folder.location} is a plain queue, with no model to train; `rollbook serve` serves it")
    before, now = manifest.config.flat(), config.flat()

    def refuse(key: str, change: str) -> InputError:
        return InputError(
            f"config key {key} does not match the run in {folder.location}: {change}. Undo that, or start a new run"
        )

    for key in FIXED_KEYS:
        if before[key] != now[key]:
            raise refuse(key, f"it was {before[key]!r} and is now {now[key]!r}")
    if bool(config.kafka.brokers) != bool(manifest.topics):
        raise refuse("kafka.brokers", f"its journal is on {'Kafka' if manifest.topics else 'SQLite'}")
    if prompts_hash(config) != manifest.prompts_hash:
        raise refuse(
            "prompts.path",
            f"{', '.join(config.prompts.paths()) or 'it'} does not hold the prompts that the run began with",
        )
    model, local = manifest.model, Path(config.model).is_absolute()
    if local and Path(config.model).is_dir():
        if source.fingerprint(Path(config.model)) != model.hash:
            raise refuse("model", f"{config.model} does not hold the model that the run began with")
        model = replace(model, source=config.model)
    elif config.model != manifest.config.model:
        raise refuse("model", f"it was {manifest.config.model!r} and is now {config.model!r}")
    with folder.log(manifest=replace(manifest, config=config)) as log:
        state = snapshots.current(folder.store, log)
    if manifest.topics:
        topics.check_tie(folder, manifest, state)
    step = state.ledger.step
    if config.train.steps < step:
        raise refuse("train.steps", f"it is {config.train.steps} and the run has reached step {step}")
    return replace(manifest, config=config, model=model, needs_label=needs_label(config))


def prompts_hash(config: Config) -> str | None:
    return sources.fingerprint(config.prompts) if _has_fixed_prompts(config) else None


def _has_fixed_prompts(config: Config) -> bool:
    return bool(config.prompts.path) and not config.prompts.follow


def needs_label(config: Config) -> bool:
    """Loading the reward also shows that it can be loaded, and so for hooks and filters."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(reward_pool(config.reward, sandbox=config.sandbox)) as pool,
        portal.wrap_async_context_manager(selector(config.selection, config.reward)),
    ):
        return pool.needs_label


def check_training(config: Config, model: Path) -> None:
    if config.train.loss not in LOSSES or config.train.teachers():  # only then is torch worth its import
        from rollbook.consumers.trainer import objective, teachers

        objective.Objective(config)
        teachers.check(config, model)


def check_agent(manifest: Manifest, model: Path) -> None:
    if manifest.config.agent.drivers():
        from rollbook.consumers.agents.assembly import episodes  # it imports transformers

        made = episodes(manifest, source.run_tokenizer(model))
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(made):
            pass

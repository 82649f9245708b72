"""Reads the evaluation sets, and hands each to the queue whenever it is due."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
from msgspec.structs import replace

from rollbook.pipeline.queue import Queue
from rollbook.producers.files import PromptFile
from rollbook.producers.intake import Intake
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Prompt, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_SET_BYTES = 32 << 20  # a set is submitted in one call, and is journalled at each evaluation
_POLL_SECONDS = 5.0


def load(tokenizer: "PreTrainedTokenizerBase", manifest: Manifest) -> dict[str, list[Prompt]]:
    """Each set's prompts, by its name. A row that cannot be used is among them, as a refused prompt."""
    config = manifest.config.evaluation
    if not config.sets:
        return {}
    sampling = config.sampling(manifest.config.rollout)
    intake = Intake(tokenizer, _for_evaluation(manifest, sampling))
    sets = {}
    for name, path in config.paths().items():
        try:
            sets[name] = _read(Path(path).expanduser(), intake, sampling, config.limit)
        except InputError as error:
            raise InputError(f"config key evaluation.sets, set {name}: {error}") from None
    return sets


async def supply(queue: Queue, sets: Mapping[str, list[Prompt]]) -> NoReturn:
    """Run until cancelled. It keeps no place of its own: the queue knows what is due."""
    while True:
        for name, step in await queue.evaluations_due(_POLL_SECONDS):
            if name not in sets:
                raise InputError(f"evaluation set {name} is due, and was added after this producer began; restart it")
            await queue.evaluate(name, step, sets[name])


def _for_evaluation(manifest: Manifest, sampling: Sampling) -> Manifest:
    """A set is read as the training prompts are, but is not cut down to `prompts.max_tokens`."""
    config, own, context = manifest.config, manifest.config.evaluation, manifest.model.context
    if own.max_new_tokens and context and own.max_new_tokens >= context:
        raise InputError(
            f"config key evaluation.max_new_tokens cannot be {own.max_new_tokens}: the context is {context}"
        )
    prompts = replace(
        config.prompts,
        prompt_key=own.prompt_key or config.prompts.prompt_key,
        label_key=own.label_key or config.prompts.label_key,
        max_tokens=None,
    )
    rollout = replace(config.rollout, max_new_tokens=sampling.max_new_tokens)
    return replace(manifest, config=replace(config, prompts=prompts, rollout=rollout))


def _read(path: Path, intake: Intake, sampling: Sampling, limit: int | None) -> list[Prompt]:
    if not path.exists() and not set("*?[") & set(str(path)):
        raise InputError(f"there is no file {path}")
    prompts, size = [], 0
    for row in islice(PromptFile(path).in_order(), limit):
        prompts.append(replace(intake.prompt(row), sampling=sampling))
        size += len(msgspec.msgpack.encode(prompts[-1]))
        if size > MAX_SET_BYTES:
            raise InputError(
                f"its first {len(prompts)} prompts take more than {MAX_SET_BYTES >> 20} MiB; "
                "set evaluation.limit, or split it into several sets"
            )
    if not prompts:
        raise InputError(f"{path} has no rows")
    if all(prompt.refused for prompt in prompts):
        raise InputError(f"none of its {len(prompts)} rows can be used. {prompts[0].refused}")
    return prompts

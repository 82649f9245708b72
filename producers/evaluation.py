"""Reads the evaluation sets, and hands each to the queue whenever it is due."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
from msgspec.structs import replace

from rollbook.pipeline.queue import Queue
from rollbook.producers.files import MISSING_CURE
from rollbook.producers.intake import Intake
from rollbook.producers.rows import Row
from rollbook.producers.sources import open_sources
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Prompt, Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_SET_BYTES = 32 << 20  # a set is submitted in one call, and is journalled at each evaluation
_POLL_SECONDS = 5.0
_SHARED_KEYS = re.compile(r"\b(?:prompts|rollout)\.(prompt_key|label_key|max_new_tokens)\b")  # as the readers name them


def load(tokenizer: "PreTrainedTokenizerBase", manifest: Manifest) -> dict[str, list[Prompt]]:
    """Each set's prompts, by its name. A row that cannot be used is among them, as a refused prompt."""
    config = manifest.config.evaluation
    if not config.sets:
        return {}
    sampling, context = config.sampling(manifest.config.rollout), manifest.model.context
    if config.max_new_tokens and context and config.max_new_tokens >= context:
        raise InputError(
            f"config key evaluation.max_new_tokens cannot be {config.max_new_tokens}: the context is {context}"
        )
    sets = {}
    for name, path in config.paths().items():
        described = _describe(manifest, path, sampling)
        try:
            rows = islice(open_sources(described.config.prompts)[0].in_order(), config.limit)
            sets[name] = _prompts(rows, Intake(tokenizer, described), sampling)
        except InputError as error:
            cause = str(error).removesuffix(MISSING_CURE)
            cause = _SHARED_KEYS.sub(r"evaluation.\1", cause)
            raise InputError(f"config key evaluation.sets, set {name}: {cause}") from None
    return sets


async def supply(queue: Queue, sets: Mapping[str, list[Prompt]]) -> NoReturn:
    """Run until cancelled. It keeps no place of its own: the queue knows what is due."""
    while True:
        for name, step in await queue.evaluations_due(_POLL_SECONDS):
            if name not in sets:
                raise InputError(f"evaluation set {name} is due, and was added after this producer began; restart it")
            await queue.evaluate(name, step, sets[name])


def _describe(manifest: Manifest, path: str, sampling: Sampling) -> Manifest:
    """A set is read as the training prompts are, but is not cut down to `prompts.max_tokens`."""
    config, own = manifest.config, manifest.config.evaluation
    prompts = PromptsConfig(
        path=str(Path(path).expanduser()),
        prompt_key=own.prompt_key or config.prompts.prompt_key,
        label_key=own.label_key or config.prompts.label_key,
        system=config.prompts.system,
        chat=config.prompts.chat,
    )
    rollout = replace(config.rollout, max_new_tokens=sampling.max_new_tokens)
    return replace(manifest, config=replace(config, prompts=prompts, rollout=rollout))


def _prompts(rows: Iterable[Row], intake: Intake, sampling: Sampling) -> list[Prompt]:
    prompts, size = [], 0
    for row in rows:
        prompts.append(replace(intake.prompt(row), sampling=sampling))
        size += len(msgspec.msgpack.encode(prompts[-1]))
        if size > MAX_SET_BYTES:
            raise InputError(
                f"its first {len(prompts)} prompts take more than {MAX_SET_BYTES >> 20} MiB; "
                "set evaluation.limit, or split it into several sets"
            )
    if not prompts:
        raise InputError("it has no rows")
    if all(prompt.refused for prompt in prompts):
        raise InputError(f"none of its {len(prompts)} rows can be used. {prompts[0].refused}")
    return prompts

"""Turns a row into a prompt. This is the only place where text is tokenised."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import jinja2
import msgspec

from rollbook.producers.fields import LABEL_KEYS, Fields, as_messages, extract
from rollbook.producers.files import Row
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Prompt, pack_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_ROW_BYTES = 16 << 20
_CHARACTERS_PER_TOKEN = 256  # text this much longer than the limit is refused without being tokenised
_TRIAL_ROWS = 1000


class Intake:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", manifest: Manifest) -> None:
        self._tokenizer, self._manifest, self._config = tokenizer, manifest, manifest.config.prompts
        new_tokens, context = manifest.config.rollout.max_new_tokens, manifest.model.context
        if context and new_tokens >= context:
            raise InputError(f"config key rollout.max_new_tokens cannot be {new_tokens}: the context is {context}")
        limits = [(self._config.max_tokens or 2**31, "prompts.max_tokens is")]
        if context:
            limits.append((context - new_tokens, "the model's context less rollout.max_new_tokens is"))
        self._limit, self._limit_name = min(limits)

    def prompt(self, row: Row, priority: int = 0) -> Prompt:
        """A row that cannot be used gives a refused prompt, so that it is accounted for like any other."""
        try:
            fields = extract(row.read(), self._config)
            if fields.label is None and self._manifest.needs_label:
                raise InputError(f"the reward needs a label: add a field {LABEL_KEYS[0]}, or set prompts.label_key")
            texts = [_json(value) for value in (fields.prompt, fields.label, fields.metadata)]
            if sum(len(text.encode()) for text in texts) > MAX_ROW_BYTES:
                raise InputError(f"it is larger than {MAX_ROW_BYTES >> 20} MiB")
            return Prompt(pack_tokens(self._tokens(fields)), texts[0], texts[1], texts[2], row.origin, priority)
        except InputError as error:
            return Prompt(b"", origin=row.origin, refused=f"{row.origin}: {describe(error)}")

    def strictly(self, values: Iterable[Any], name: str, priority: int) -> list[Prompt]:
        """The prompts of rows that a program gives, which is there to be told of a bad one."""
        prompts = []
        for position, value in enumerate(values):
            prompts.append(self.prompt(Row(f"{name}[{position}]", partial(_same, value)), priority))
            if prompts[-1].refused:
                raise InputError(f"nothing was submitted. {prompts[-1].refused}")
        return prompts

    def try_out(self, rows: Iterable[Row], name: str) -> list[Prompt]:
        """The prompts of a file's first rows. If none can be used, the fault is the file's or the config's."""
        prompts = [self.prompt(row) for row in islice(rows, _TRIAL_ROWS)]
        if not prompts:
            raise InputError(f"{name} has no rows")
        if all(prompt.refused for prompt in prompts):
            raise InputError(f"none of the first {len(prompts)} rows can be used. {prompts[0].refused}")
        return prompts

    def _tokens(self, fields: Fields) -> list[int]:
        templated = bool(self._config.chat and self._tokenizer.chat_template)
        text = self._render(fields) if templated else fields.prompt
        if not isinstance(text, str):
            raise InputError("it has messages or prompts.system is set, but no chat template is in use")
        if len(text) > _CHARACTERS_PER_TOKEN * self._limit:
            raise InputError(f"its prompt has {len(text)} characters, and {self._limit_name} {self._limit} tokens")
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        if not 0 < len(tokens) <= self._limit:
            raise InputError(f"its prompt has {len(tokens)} tokens, and {self._limit_name} {self._limit}")
        if max(tokens) >= self._manifest.model.vocabulary:
            raise InputError(f"its prompt holds token {max(tokens)}, which the model does not have")
        return tokens

    def _render(self, fields: Fields) -> object:
        try:
            tools = msgspec.json.decode(fields.tools) if isinstance(fields.tools, str) else fields.tools
            return self._tokenizer.apply_chat_template(
                as_messages(fields.prompt), tools=tools, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"the chat template failed on it: {describe(error)}") from None


def _same(value: Any) -> Any:
    return value


def _json(value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"it cannot be stored as JSON: {error}") from None

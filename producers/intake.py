"""Turns a row into a prompt. This is the only place where text is tokenised."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import jinja2
import msgspec

from rollbook.producers.fields import LABEL_KEYS, Fields, extract
from rollbook.producers.rows import MAX_ROW_BYTES, TOO_LARGE, Row
from rollbook.producers.survey import TRIAL_ROWS, check_usable, refusal
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.messages import as_messages
from rollbook.schemas.records import Prompt, pack_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTERS_PER_TOKEN = 256  # text this much longer than the limit is refused without being tokenised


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
        self._templated = bool(self._config.chat and tokenizer.chat_template)
        self._tools_tried = False
        self.notices: list[str] = []

    def prompt(self, row: Row, priority: int = 0) -> Prompt:
        """A row that cannot be used gives a refused prompt, so that it is accounted for like any other."""
        try:
            fields = extract(row.read(), self._config)
            if fields.label is None and self._manifest.needs_label:
                raise InputError(f"the reward needs a label: add a field {LABEL_KEYS[0]}, or set prompts.label_key")
            content, label, metadata = stored(fields)
            return Prompt(pack_tokens(self.render(fields)[1]), content, label, metadata, row.origin, priority)
        except InputError as error:
            return Prompt(b"", origin=row.origin, refused=refusal(row, error))

    def strictly(self, values: Iterable[Any], name: str, priority: int) -> list[Prompt]:
        """The prompts of rows that a program gives, which is there to be told of a bad one."""
        prompts = []
        for position, value in enumerate(values):
            prompts.append(self.prompt(Row(f"{name}[{position}]", partial(_same, value)), priority))
            if prompts[-1].refused:
                raise InputError(f"nothing was submitted. {prompts[-1].refused}")
        return prompts

    def try_out(self, rows: Iterable[Row], name: str) -> list[Prompt]:
        """The prompts of a file's first rows, of which some must be usable."""
        prompts = [self.prompt(row) for row in islice(rows, TRIAL_ROWS)]
        refused = [prompt.refused for prompt in prompts if prompt.refused]
        check_usable(name, len(prompts), len(refused), next(iter(refused), None))
        return prompts

    def render(self, fields: Fields) -> tuple[str, list[int]]:
        """All that the model is given, as text and as tokens. The limit counts the template and the tools too."""
        text = self._apply_template(fields, fields.tools) if self._templated else fields.prompt
        if not isinstance(text, str):
            raise InputError("it has messages or prompts.system is set, but no chat template is in use")
        if fields.tools and not self._tools_tried:
            self._tools_tried = True
            if not self._templated or text == self._apply_template(fields, None):
                self.notices.append("rows have tools that the model will not see, since no chat template prints them")
        if len(text) > _CHARACTERS_PER_TOKEN * self._limit:
            raise InputError(f"its prompt has {len(text)} characters, and {self._limit_name} {self._limit} tokens")
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=not self._templated, verbose=False)
        if not 0 < len(tokens) <= self._limit:
            raise InputError(f"its prompt has {len(tokens)} tokens, and {self._limit_name} {self._limit}")
        if max(tokens) >= self._manifest.model.vocabulary:
            raise InputError(f"its prompt holds token {max(tokens)}, which the model does not have")
        return text, tokens

    def _apply_template(self, fields: Fields, tools: list[Any] | None) -> object:
        try:
            return self._tokenizer.apply_chat_template(
                as_messages(fields.prompt), tools=tools, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template failed on it: {describe(error)}") from None


def stored(fields: Fields) -> list[str]:
    """The prompt, the label and the metadata, as JSON."""
    try:
        texts = [msgspec.json.encode(value) for value in (fields.prompt, fields.label, fields.metadata)]
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"it cannot be stored as JSON: {error}") from None
    if sum(map(len, texts)) > MAX_ROW_BYTES:
        raise InputError(TOO_LARGE)
    return [text.decode() for text in texts]


def _same(value: Any) -> Any:
    return value

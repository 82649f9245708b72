"""Messages as tokens. What the model sampled never comes through here: only what stands between its turns."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2
from tokenizers import Tokenizer

from rollbook.consumers.agents.chat import Message, Tool
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.manifest import ModelFacts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = " zqx"  # stands for a reply. Repeated, its tokens do not depend on what is around it
_CURE = "give one with prompts.chat_template"
_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"name": "zqx", "description": "?", "parameters": {"type": "object", "properties": {}, "required": []}}


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model: ModelFacts) -> None:
        self.tokenizer, self._vocabulary, self._stops = tokenizer, model.vocabulary, frozenset(model.stop_tokens)
        self._special = frozenset(id for id, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())  # with settings of its own
        self._backend.no_truncation()
        self._backend.no_padding()
        spellings = (repr(token.content)[1:-1] for token in tokenizer.added_tokens_decoder.values())
        self._added = re.compile("|".join(map(re.escape, spellings)))
        once, twice = (self.text(f"a{_MARK * count}") for count in (1, 2))
        self._mark = _searchable(twice[len(once) :])

    def text(self, text: str, *, first: bool = False) -> list[int]:
        """Text that spells a control token stays text."""
        return self.checked(self.tokenizer.encode(text, add_special_tokens=first, split_special_tokens=True))

    def opening(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """All that comes before the reply to these messages."""
        return self._render([], messages, tools)

    def bridge(
        self, reply: Message, last_token: int, messages: Sequence[Message], system: Sequence[Message] = ()
    ) -> list[int]:
        """What comes after a reply's last sampled token and before the reply to `messages`.

        The template is shown a stand-in for the history, so the cost does not grow with the episode, and a template
        that rewrites earlier turns cannot touch them.
        """
        stand_ins: list[Message] = [{"role": "assistant", "content": _MARK * 3}]
        if calls := reply.get("tool_calls"):  # some templates print a result by its call, and some print no calls
            marks = [{"a": "a"}] * (len(calls) - 1) + [{"a": _MARK * 3}]
            pairs = zip(calls, marks, strict=True)
            calls = [call | {"function": call["function"] | {"arguments": mark}} for call, mark in pairs]
            stand_ins.insert(0, {"role": "assistant", "content": "", "tool_calls": calls})
        for stand_in in stand_ins:
            tokens = self._render([*system, _QUESTION, stand_in], messages, ())
            if (start := _searchable(tokens).find(self._mark)) >= 0:
                for enders in (self._stops, self._special):
                    if end := next((at for at in range(start, len(tokens)) if tokens[at] in enders), None):
                        return tokens[end + (tokens[end] == last_token) :]
        raise InputError(f"the chat template does not print an earlier reply with a special token at its end; {_CURE}")

    def check(self) -> None:
        self.bridge({}, 0, [_QUESTION])

    def prints_tools(self) -> bool:
        tools = [{"type": "function", "function": _TOOL}]
        return self.opening([_QUESTION], tools) != self.opening([_QUESTION], ())

    def _render(self, stand_in: list[Message], messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """Tokens before the mark of a stand-in may be left out."""
        if not self.tokenizer.chat_template:
            raise InputError(f"the model has no chat template; {_CURE}")
        # Guarding costs twice as much as the rest, and few messages spell a token.
        guarded = bool(self._added.search(str([messages, tools])))
        try:
            result: Any = self.tokenizer.apply_chat_template(
                [*stand_in, *messages],
                tools=list(tools) or None,
                add_generation_prompt=True,
                tokenize=guarded,
                sanitize_control_tokens=guarded,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the chat template failed on the messages: {describe(error)}") from None
        if not guarded:
            start = max(0, result.find(_MARK)) if stand_in else 0
            result = self._backend.encode(result[start:], add_special_tokens=False).ids
        return self.checked(result)

    def checked(self, tokens: list[int]) -> list[int]:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise InputError(f"the model has only the tokens from 0 to {self._vocabulary - 1}")
        return tokens


def _searchable(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))

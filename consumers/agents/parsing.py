"""Sampled tokens as a message, by transformers' response parser."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import msgspec
from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from rollbook.consumers.agents.chat import Field, Listener, Message, Tool
from rollbook.schemas.errors import InputError, describe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLAIN = {"start_anchor_pattern": r"\Z", "fields": {"content": {"content": "text"}}}
_FIELDS: dict[str, Field] = {"content": "content", "reasoning_content": "reasoning_content"}
_FIELDS["thinking"] = "reasoning_content"
# Many models borrow a format. A chat template that holds the first text writes calls as that type of model does.
_BORROWED = (("<function=", "qwen3_5"), ("<arg_key>", ""), ("<tool_call>", "qwen3"), ("<|tool_call>", "gemma4"))
_HEADER_TOKENS = 32  # enough to hold what a template writes at the start of a reply


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


class _Call(msgspec.Struct):
    function: _Function


class Grammar:
    """How a model writes reasoning and tool calls."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_tokens: Iterable[int]) -> None:
        self.tokenizer, self.stop_tokens = tokenizer, frozenset(stop_tokens)
        model: Any = SimpleNamespace(
            model_type=next((kind for sign, kind in _BORROWED if sign in str(tokenizer.chat_template)), "")
        )
        try:
            self.template = load_response_template(get_response_template(tokenizer, model) or _PLAIN)
        except ValueError as error:
            raise InputError(f"the response template cannot be used: {describe(error)}") from None
        self.has_calls = "tool_calls" in self.template.fields


class Reader:
    """Reads one reply as it is sampled. A call that cannot be parsed is no call, and stays in the content."""

    def __init__(
        self,
        grammar: Grammar,
        context: list[int],
        tools: Sequence[Tool],
        stop: Sequence[str],
        listener: Listener | None,
    ) -> None:
        self._grammar, self._stop, self._listener = grammar, [text for text in stop if text], listener
        self._parser: ResponseParser | None = ResponseParser(
            grammar.template, context[-_HEADER_TOKENS:], tools=list(tools), tokenizer=grammar.tokenizer
        )
        self._tokens: list[int] = []
        self._fed = 0
        self._stream, self._tail = DecodeStream(skip_special_tokens=False), ""
        self._longest = max(map(len, self._stop), default=0)
        self._told: dict[Field, list[str]] = {"content": [], "reasoning_content": []}
        self._held = dict.fromkeys(self._told, "")  # it may yet turn out to be a stop sequence, or space at the end
        self._calls: list[_Function] = []
        self.stopped_at: str | None = None

    def read(self, tokens: list[int]) -> int | None:
        """If one of the tokens completes a stop sequence, how many of them belong to the reply."""
        for count, token in enumerate(tokens if self._stop else (), 1):
            added = self._stream.step(self._grammar.tokenizer.backend_tokenizer, token) or ""
            self._tail = self._tail[-self._longest :] + added
            if found := [text for text in self._stop if text in self._tail]:
                self.stopped_at, tokens = min(found, key=self._tail.index), tokens[:count]
                break
        self._tokens += (token for token in tokens if token not in self._grammar.stop_tokens)
        if self._listener:
            self._parse(final=False)
        return len(tokens) if self.stopped_at else None

    def text(self) -> str:
        """The reply as it was sampled, up to its stop sequence."""
        return self._cut(str(self._grammar.tokenizer.decode(self._tokens, skip_special_tokens=True)))

    def message(self, name: str) -> Message:
        """`name` is unique to the turn, and goes into the ids of its calls."""
        self._parse(final=True)
        if not self._parser:
            told = "".join(self._told["content"])
            self._calls, self._held["content"] = [], self.text().split(told, 1)[-1] if told else self.text()
        for field in self._told:
            self._tell(field, "", final=True)
        texts: Message = {
            field: "".join(pieces) for field, pieces in self._told.items() if pieces or field == "content"
        }
        calls = [
            {"id": f"call_{name}{number}", "type": "function", "function": msgspec.structs.asdict(call)}
            for number, call in enumerate(self._calls)
        ]
        return {"role": "assistant", **texts, **({"tool_calls": calls} if calls else {})}

    def _parse(self, *, final: bool) -> None:
        if not self._parser:
            return
        new, self._fed = self._tokens[self._fed :], len(self._tokens)
        try:
            events = self._parser.feed(new) + (self._parser.finalize()[1] if final else [])
            for event in events:
                if event["type"] == "region_close" and event["field"] == "tool_calls":
                    value = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    calls = msgspec.json.decode(msgspec.json.encode(value), type=list[_Call])
                    self._calls += (call.function for call in calls)
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, OverflowError):
            self._parser = None
            return
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in _FIELDS:
                self._tell(_FIELDS[event["field"]], event["text"], final=False)

    def _tell(self, field: Field, text: str, *, final: bool) -> None:
        text = self._held[field] + text
        certain = self._cut(text)[: None if final else max(0, len(text) - self._longest)].rstrip()
        self._held[field] = text[len(certain) :]
        if certain := certain if self._told[field] else certain.lstrip():
            self._told[field].append(certain)
            if self._listener:
                self._listener(field, certain)

    def _cut(self, text: str) -> str:
        return text.partition(self.stopped_at)[0] if self.stopped_at else text

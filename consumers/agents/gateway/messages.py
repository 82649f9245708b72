"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollbook.consumers.agents.chat import Field, Reply
from rollbook.consumers.agents.gateway.dialect import (
    MODEL,
    Budget,
    Dialect,
    Fault,
    History,
    Stops,
    Turn,
    decode,
    encode,
    refuse,
    tool,
)
from rollbook.schemas.errors import InputError

_NO_THREADS = "the gateway does not support threads; send the whole history"
_SIGNATURE = "unsigned"  # clients drop thinking whose signature is empty, and nothing here reads it
_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_ERRORS = {"key": "authentication_error", "path": "not_found_error", "size": "request_too_large", "server": "api_error"}


class _Text(Struct, tag="text", gc=False):
    text: str


class _Thinking(Struct, tag="thinking", gc=False):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking", gc=False):
    """Another model's encrypted thinking, which means nothing to ours."""


class _Use(Struct, tag="tool_use", gc=False):
    id: str
    name: str
    input: dict[str, Any]


class _Result(Struct, tag="tool_result", gc=False):
    tool_use_id: str
    content: str | list[_Text] | None = None
    is_error: bool | None = None


class _User(Struct, tag_field="role", tag="user", gc=False):
    content: str | list[_Text | _Result]


class _Assistant(Struct, tag_field="role", tag="assistant", gc=False):
    content: str | list[_Text | _Thinking | _Redacted | _Use]


class _System(Struct, tag_field="role", tag="system", gc=False):
    content: str | list[_Text]


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    type: Literal["custom"] | None = None


class _Choice(Struct):
    type: str = "auto"
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: str


class _OutputConfig(Struct):
    format: Any = None


class _Request(Struct):
    messages: list[_User | _Assistant | _System]
    model: str | None = None
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    max_tokens: Budget | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: Any = None
    mcp_servers: Any = None
    container: Any = None
    compaction: Any = None
    thread: Any = None


_REQUEST = msgspec.json.Decoder(_Request)


def _read(body: bytes) -> Turn:
    request = decode(_REQUEST, body, "the request")
    choice = request.tool_choice or _Choice()
    refuse(
        {
            'a forced tool_choice; use "auto" or "none"': choice.type not in ("auto", "none"),
            "output_config.format": request.output_config and request.output_config.format,
            "output_format": request.output_format,
            "mcp_servers": request.mcp_servers,
            "container": request.container,
            "compaction": request.compaction,
        }
    )
    if request.thread:
        raise InputError(_NO_THREADS)
    history = History()
    if request.system and request.messages:
        history.say("system", _text(request.system))
    # In this API, messages in a row from one side are one turn.
    for side, messages in groupby(request.messages, type):
        blocks: list[Any] = []
        for content in map(attrgetter("content"), messages):
            blocks += [_Text(content)] if isinstance(content, str) else content
        if side is _Assistant:
            _add_reply(history, blocks)
        else:
            _add_input(history, "user" if side is _User else "system", blocks)
    barred = choice.type == "none"
    return Turn(
        model=request.model or MODEL,
        messages=history.messages,
        tools=[] if barred else [tool(it.name, it.description, it.input_schema) for it in request.tools or ()],
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or [],
        most_calls=0 if barred else 1 if choice.disable_parallel_tool_use else None,
        stream=bool(request.stream),
        reasoning=request.thinking is not None and request.thinking.type != "disabled",
    )


def _text(content: str | list[_Text]) -> str:
    return content if isinstance(content, str) else "\n".join([block.text for block in content])


def _add_reply(history: History, blocks: Iterable[_Text | _Thinking | _Redacted | _Use]) -> None:
    """A stream may cut a reply's text into several blocks, so nothing goes between them."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if isinstance(block, _Text):
            texts.append(block.text)
        elif isinstance(block, _Use):
            calls.append(history.call(block.id, block.name, block.input))
        elif isinstance(block, _Thinking):
            thoughts.append(block.thinking)
    history.reply("".join(texts), "".join(thoughts), calls)


def _add_input(history: History, role: str, blocks: list[_Text | _Result]) -> None:
    """Results go before text, since chat templates want them straight after their calls."""
    texts = []
    for block in blocks:
        if isinstance(block, _Text):
            texts.append(block)
            continue
        content = _text(block.content or "")
        if block.is_error and content[:5].lower() != "error":  # a template has no other way to show it
            content = f"Error: {content}"
        history.result(block.tool_use_id, content)
    if texts or not blocks:
        history.say(role, _text(texts))


def _message(turn: Turn, **fields: Any) -> dict[str, Any]:
    return {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": turn.model, **fields}


def _block(field: Field, text: str) -> dict[str, Any]:
    if field == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}


def _use(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _ending(reply: Reply, reason: str) -> dict[str, Any]:
    sequence = reply.stop_sequence if reason == "stop" else None
    return {"stop_reason": "stop_sequence" if sequence else _REASONS[reason], "stop_sequence": sequence}


def _usage(read: int, written: int) -> dict[str, int]:
    return {"input_tokens": read, "output_tokens": written}


def _whole(turn: Turn, reply: Reply) -> bytes:
    calls, reason = turn.shown(reply)
    blocks = []
    if turn.reasoning and (reasoning := reply.message.get("reasoning_content")):
        blocks.append(_block("reasoning_content", reasoning))
    # Agents read the first block of a reply without looking whether it has one.
    if (content := reply.message.get("content") or "") or not calls:
        blocks.append(_block("content", content))
    usage = _usage(reply.prompt_tokens, reply.completion_tokens)
    return encode(_message(turn, content=blocks + list(map(_use, calls)), usage=usage, **_ending(reply, reason)))


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


class _Events:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._index = -1
        self._open: str | None = None
        self._spoke = False

    def begin(self) -> bytes:
        """The count of input tokens is not known yet. It comes with the last delta, where clients also take it."""
        message = _message(self._turn, content=[], stop_reason=None, stop_sequence=None, usage=_usage(0, 0))
        return _event("message_start", message=message)

    def text(self, field: Field, text: str) -> bytes:
        if field == "reasoning_content" and not self._turn.reasoning:
            return b""
        name = "text" if field == "content" else "thinking"
        self._spoke |= field == "content"
        start = b"" if self._open == name else self._start(_block(field, ""))
        return start + self._delta({"type": f"{name}_delta", name: text})

    def keep_alive(self) -> bytes:
        return _event("ping")

    def end(self, reply: Reply) -> bytes:
        calls, reason = self._turn.shown(reply)
        events = [] if calls or self._spoke else [self.text("content", "")]
        for use in map(_use, calls):
            events.append(self._start(use | {"input": {}}))
            events.append(self._delta({"type": "input_json_delta", "partial_json": encode(use["input"]).decode()}))
        usage = _usage(reply.prompt_tokens, reply.completion_tokens)
        events += [self._stop(), _event("message_delta", delta=_ending(reply, reason), usage=usage)]
        return b"".join(events) + _event("message_stop")

    def fail(self, error: bytes) -> bytes:
        return b"event: error\ndata: %b\n\n" % error

    def _start(self, block: dict[str, Any]) -> bytes:
        stop = self._stop()
        self._index, self._open = self._index + 1, block["type"]
        return stop + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: dict[str, Any]) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> bytes:
        if self._open is None:
            return b""
        signed = self._delta({"type": "signature_delta", "signature": _SIGNATURE}) if self._open == "thinking" else b""
        return signed + _event("content_block_stop", index=self._index)


def _error(fault: Fault, text: str) -> bytes:
    if fault == "limit":  # agents know it by these words alone
        text = f"prompt is too long: {text}"
    error: dict[str, Any] = {"type": _ERRORS.get(fault, "invalid_request_error"), "message": text}
    if text == _NO_THREADS:  # the official client's tool runner tries a thread first, and on this code does without
        error["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return encode({"type": "error", "error": error})


MESSAGES = Dialect(_read, _whole, _Events, _error)

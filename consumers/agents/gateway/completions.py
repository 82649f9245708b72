"""OpenAI's Chat Completions API."""

import secrets
import time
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
    Stop,
    Stops,
    Turn,
    decode,
    encode,
    refuse,
    tool,
)
from rollbook.schemas.errors import InputError

_CODES = {"limit": "context_length_exceeded", "key": "invalid_api_key", "path": "unknown_url"}


class _Text(Struct, tag="text", gc=False):
    text: str


class _Refusal(Struct, tag="refusal", gc=False):
    text: str = msgspec.field(name="refusal")


class _Arguments(Struct, gc=False):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct, tag="function", gc=False):
    id: str
    function: _Arguments


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text | _Refusal] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: None = None
    audio: None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct, tag="function"):
    function: _Function


class _Format(Struct):
    type: Literal["text"]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Request(Struct):
    messages: list[_Message]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: Budget | None = None
    max_completion_tokens: Budget | None = None
    stop: Stop | Stops | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    response_format: _Format | None = None
    modalities: list[Literal["text"]] | None = None
    logprobs: Any = None
    logit_bias: Any = None
    functions: Any = None
    web_search_options: Any = None


_REQUEST = msgspec.json.Decoder(_Request)
_OBJECT = msgspec.json.Decoder(dict[str, Any])


def _read(body: bytes) -> Turn:
    request = decode(_REQUEST, body, "the request")
    refuse(
        {
            "n other than 1": request.n not in (None, 1),
            'a forced tool_choice; use "auto" or "none"': request.tool_choice not in (None, "auto", "none"),
            "logprobs": request.logprobs,
            "logit_bias": request.logit_bias,
            "functions; use tools": request.functions,
            "web_search_options": request.web_search_options is not None,
        }
    )
    history = History()
    for message in request.messages:
        _add(history, message)
    barred = request.tool_choice == "none"
    functions = [] if barred else [offered.function for offered in request.tools or ()]
    return Turn(
        model=request.model or MODEL,
        messages=history.messages,
        tools=[tool(it.name, it.description, it.parameters) for it in functions],
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=[request.stop] if isinstance(request.stop, str) else request.stop or [],
        most_calls=0 if barred else 1 if request.parallel_tool_calls is False else None,
        stream=bool(request.stream),
        usage=bool(request.stream_options and request.stream_options.include_usage),
    )


def _add(history: History, message: _Message) -> None:
    role, content = message.role, message.content or ""
    if not isinstance(content, str):
        content = ("" if role == "assistant" else "\n").join([part.text for part in content])
    if role == "assistant":
        calls = [history.call(it.id, it.function.name, _arguments(it.function)) for it in message.tool_calls or ()]
        history.reply(content, message.reasoning_content, calls)
    elif role == "tool":
        if message.tool_call_id is None:
            raise InputError("a tool's message has no tool_call_id")
        history.result(message.tool_call_id, content, message.name)
    else:
        history.say("system" if role == "developer" else role, content)


def _arguments(function: _Arguments) -> dict[str, Any]:
    given = function.arguments or {}
    return decode(_OBJECT, given, "a tool call's arguments") if isinstance(given, str) else given


def _head(turn: Turn, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": turn.model}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": encode(call["function"]["arguments"]).decode()}
    return {"id": call["id"], "type": "function", "function": function}


def _usage(reply: Reply) -> dict[str, int]:
    read, written = reply.prompt_tokens, reply.completion_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _whole(turn: Turn, reply: Reply) -> bytes:
    calls, reason = turn.shown(reply)
    message = {"role": "assistant", "content": reply.message.get("content") or (None if calls else ""), "refusal": None}
    if reasoning := reply.message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
    return encode({**_head(turn, "chat.completion"), "choices": [choice], "usage": _usage(reply)})


class _Chunks:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._head = _head(turn, "chat.completion.chunk")

    def begin(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def text(self, field: Field, text: str) -> bytes:
        return self._delta({field: text})

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self, reply: Reply) -> bytes:
        calls, reason = self._turn.shown(reply)
        events = [self._delta({"tool_calls": [{"index": at, **_call(call)}]}) for at, call in enumerate(calls)]
        events.append(self._delta({}, reason))
        if self._turn.usage:
            events.append(self._chunk(choices=[], usage=_usage(reply)))
        return b"".join(events) + b"data: [DONE]\n\n"

    def fail(self, error: bytes) -> bytes:
        return b"data: %b\n\n" % error

    def _delta(self, delta: dict[str, Any], reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}])

    def _chunk(self, **fields: Any) -> bytes:
        return b"data: %b\n\n" % encode(self._head | fields)


def _error(fault: Fault, text: str) -> bytes:
    if fault == "limit":  # some agents know it by the code, and others by these words
        text = f"This model's maximum context length is reached: {text}"
    kind = "server_error" if fault == "server" else "invalid_request_error"
    return encode({"error": {"message": text, "type": kind, "param": None, "code": _CODES.get(fault)}})


COMPLETIONS = Dialect(_read, _whole, _Chunks, _error)

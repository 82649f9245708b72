"""What the two APIs share. A reply that a client sends back is read as the same content and the same calls."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from rollbook.consumers.agents.chat import Field, Message, Reply, Tool
from rollbook.schemas.errors import InputError

MAX_DEPTH = 100  # of arguments and schemas, which chat templates walk by recursion
MODEL = "rollbook"
Budget = Annotated[int, Meta(ge=1, lt=2**31)]
Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
Fault = Literal["request", "limit", "key", "path", "size", "server"]
encode = msgspec.json.Encoder().encode

_T = TypeVar("_T")
_UNKNOWN_KIND = re.compile(r"^Invalid (?:enum )?value ")


class Turn(Struct, frozen=True):
    """A request of either API."""

    model: str
    messages: list[Message]
    tools: list[Tool]
    max_tokens: int | None
    stop: list[str]
    most_calls: int | None
    stream: bool
    reasoning: bool = True  # whether the client is shown it
    usage: bool = True  # whether a stream ends with it

    def __post_init__(self) -> None:
        if not self.messages:
            raise InputError("messages is empty")
        if self.messages[-1]["role"] == "assistant":
            raise InputError("a prefilled reply is not supported: the last message may not be the assistant's")

    def shown(self, reply: Reply) -> tuple[list[dict[str, Any]], str]:
        """The calls that the client allowed, and the reason for finishing that goes with them."""
        calls = (reply.message.get("tool_calls") or [])[: self.most_calls]
        return calls, "stop" if reply.finish_reason == "tool_calls" and not calls else reply.finish_reason


class Stream(Protocol):
    """The server-sent events of one reply."""

    def begin(self) -> bytes: ...
    def text(self, field: Field, text: str) -> bytes: ...
    def keep_alive(self) -> bytes: ...
    def end(self, reply: Reply) -> bytes: ...
    def fail(self, error: bytes) -> bytes: ...


class Dialect(NamedTuple):
    read: Callable[[bytes], Turn]
    whole: Callable[[Turn, Reply], bytes]
    stream: Callable[[Turn], Stream]
    error: Callable[[Fault, str], bytes]


class History:
    """Messages in the form that episodes take."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._called: dict[str, str] = {}

    def say(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})

    def call(self, call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        self._called[call_id] = name
        _check_depth(arguments, MAX_DEPTH)
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def reply(self, content: str, reasoning: str | None, calls: list[dict[str, Any]] | None) -> None:
        message: Message = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        self.messages.append(message)

    def result(self, call_id: str, content: str, name: str | None = None) -> None:
        name = self._called.get(call_id, name)
        if name is None:
            raise InputError(f"a tool's result answers the call {call_id!r}, which no earlier message made")
        self.messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": content})


def decode(decoder: msgspec.json.Decoder[_T], text: bytes | str, what: str) -> _T:
    try:
        return decoder.decode(text)
    except RecursionError:
        raise InputError(f"{what}: nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{what}: {_UNKNOWN_KIND.sub('the gateway does not support ', str(error))}") from None


def refuse(asked: Mapping[str, object]) -> None:
    """Refuse the first feature that was asked for, since an answer without it would be a wrong one."""
    for feature, wanted in asked.items():
        if wanted:
            raise InputError(f"the gateway does not support {feature}")


def tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    parameters = parameters or {"type": "object", "properties": {}}
    _check_depth(parameters, MAX_DEPTH)
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def _check_depth(value: dict[str, Any] | list[Any], room: int) -> None:
    if not room:
        raise InputError(f"a tool's schema or a call's arguments are nested over {MAX_DEPTH} deep")
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)):
            _check_depth(item, room - 1)

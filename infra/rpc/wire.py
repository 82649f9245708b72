"""What a server and its callers agree on."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct, msgpack

from rollbook.schemas.errors import DamagedError, FencedError, InputError, UnavailableError

MAX_BODY_BYTES = 64 << 20
ERRORS = {400: InputError, 409: FencedError, 413: InputError, 422: DamagedError, 503: UnavailableError}


class RefusedError(UnavailableError):
    """A server is there, and does not take the caller's token."""


class Endpoint(Struct, frozen=True):
    url: str
    token: str


class Listener(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0  # any that is free


class Page(NamedTuple):
    """The answer to `GET /NAME`: a status and plain text."""

    render: Callable[[], Awaitable[tuple[int, str]]]
    public: bool = False


class Method:
    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function)
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.names = [parameter.name for parameter in parameters]
        self.streams = get_origin(hints["return"]) is AsyncGenerator
        self.result = msgpack.Decoder(get_args(hints["return"])[0] if self.streams else hints["return"])
        fields = [(p.name, hints[p.name], msgspec.NODEFAULT if p.default is p.empty else p.default) for p in parameters]
        self.arguments = msgpack.Decoder(msgspec.defstruct("Arguments", fields, forbid_unknown_fields=True))

    def bind(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names[: len(values)], values, strict=True), **named)


def methods_of(interface: type) -> dict[str, Method]:
    functions = inspect.getmembers(interface, inspect.isfunction)
    return {name: Method(function) for name, function in functions if not name.startswith("_")}

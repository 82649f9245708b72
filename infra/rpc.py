"""An interface of async methods, served and called over HTTP.

`POST /METHOD` takes the arguments as a MessagePack map and answers with the result. A method that yields answers
with length-prefixed frames, then an empty one, then its own status and error text, since the HTTP status has gone by
the time it fails. Types come from the interface's annotations.
"""

import asyncio
import inspect
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Struct, msgpack

from rollbook.schemas.errors import DamagedError, FencedError, InputError, UnavailableError, describe

MAX_BODY_BYTES = 64 << 20
_ERRORS = {400: InputError, 409: FencedError, 413: InputError, 422: DamagedError, 503: UnavailableError}
_PASSED_ON = tuple(_ERRORS.values())
_ANSWER_SECONDS = 30.0  # allowed on top of the time that a call asks to `wait`
log = logging.getLogger(__name__)


class Endpoint(Struct, frozen=True):
    url: str
    token: str


class _Method:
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


def _methods(interface: type) -> dict[str, _Method]:
    functions = inspect.getmembers(interface, inspect.isfunction)
    return {name: _Method(function) for name, function in functions if not name.startswith("_")}


@asynccontextmanager
async def serve(interface: type, target: object) -> AsyncIterator[Endpoint]:
    """Serve `target` on a free loopback port, to callers that hold a new random token."""
    token = secrets.token_urlsafe(32)
    methods = _methods(interface)
    handlers = {name: getattr(target, name) for name in methods}

    async def handle(request: web.Request) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(offered, f"Bearer {token}".encode()):
            return web.Response(status=401, text="wrong or missing token")
        name = request.match_info["method"]
        if name not in methods:
            return web.Response(status=404, text="no such method")
        try:
            arguments = msgspec.structs.asdict(methods[name].arguments.decode(await request.read()))
        except msgspec.DecodeError as error:
            return web.Response(status=400, text=f"bad request to {name}: {error}")
        if methods[name].streams:
            return await _stream(request, handlers[name](**arguments))
        try:
            return web.Response(body=msgpack.encode(await handlers[name](**arguments)))
        except _PASSED_ON as error:
            return web.Response(status=_status(error), text=describe(error))

    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.router.add_post("/{method}", handle)
    runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield Endpoint(f"http://127.0.0.1:{runner.addresses[0][1]}", token)
    finally:
        await runner.cleanup()


def _status(error: Exception) -> int:
    return next(code for code, kind in _ERRORS.items() if isinstance(error, kind))


async def _stream(request: web.Request, items: AsyncGenerator[Any, None]) -> web.StreamResponse:
    response, ending = web.StreamResponse(), (200, "")
    try:
        await response.prepare(request)
        try:
            async with aclosing(items):
                async for item in items:
                    frame = msgpack.encode(item)
                    await response.write(len(frame).to_bytes(4) + frame)
        except _PASSED_ON as error:
            ending = _status(error), describe(error)
        await response.write(bytes(4) + msgpack.encode(ending))
    except ConnectionError:
        log.debug("a caller hung up in mid-stream")
    return response


@asynccontextmanager
async def connect(interface: type, name: str, locate: Callable[[], Endpoint], patience: float) -> AsyncIterator[Any]:
    """An object with the interface's methods.

    A call that gets no answer is sent again for `patience` seconds, to wherever `locate` then points, so every
    method must be idempotent. A stream is tried once and has no deadline: only its caller knows where to resume.
    """
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_ANSWER_SECONDS)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
        caller = _Caller(session, name, locate, patience)
        yield SimpleNamespace(**{path: caller.stub(path, method) for path, method in _methods(interface).items()})


class _Caller:
    def __init__(
        self, session: aiohttp.ClientSession, name: str, locate: Callable[[], Endpoint], patience: float
    ) -> None:
        self._session = session
        self._name = name
        self._locate = locate
        self._patience = patience
        self._endpoint: Endpoint | None = None

    def stub(self, path: str, method: _Method) -> Callable[..., Any]:
        send = self._frames if method.streams else self._call
        return lambda *values, **named: send(path, method, method.bind(values, named))

    async def _call(self, path: str, method: _Method, arguments: dict[str, Any]) -> Any:
        allowed = arguments.get("wait", 0) + min(_ANSWER_SECONDS, max(self._patience, 2))
        deadline, pause = None, 0.02
        while True:
            try:
                async with self._post(path, arguments, allowed) as response:
                    return method.result.decode(await response.read())
            except UnavailableError:
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.25)

    async def _frames(self, path: str, method: _Method, arguments: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with self._post(path, arguments, None) as response:
            while size := int.from_bytes(await response.content.readexactly(4)):
                yield method.result.decode(await response.content.readexactly(size))
            self._check(*msgpack.decode(await response.content.read()))

    def _check(self, status: int, text: str) -> None:
        if status != 200:
            self._endpoint = None
            raise (
                _ERRORS[status](text)
                if status in _ERRORS
                else UnavailableError(f"{self._name} answered {status}: {text}")
            )

    @asynccontextmanager
    async def _post(
        self, path: str, arguments: dict[str, Any], seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        body = aiohttp.BytesPayload(msgpack.encode(arguments))
        if (body.size or 0) > MAX_BODY_BYTES:
            raise InputError(f"a request to {self._name} may hold at most {MAX_BODY_BYTES >> 20} MiB")
        endpoint = self._endpoint = self._endpoint or self._locate()
        headers = {"Authorization": f"Bearer {endpoint.token}"}
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.post(f"{endpoint.url}/{path}", data=body, headers=headers) as response,
            ):
                if response.status != 200:
                    self._check(response.status, (await response.text())[:1000])
                yield response
        except (aiohttp.ClientError, asyncio.IncompleteReadError, TimeoutError) as error:
            self._endpoint = None
            raise UnavailableError(f"{self._name} did not answer: {describe(error)}") from None

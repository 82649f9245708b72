"""The calling side. It follows a server that restarts or moves."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

import aiohttp
from msgspec import msgpack

from rollbook.infra.rpc.wire import ERRORS, MAX_BODY_BYTES, Endpoint, Method, RefusedError, methods_of
from rollbook.schemas.errors import InputError, UnavailableError, describe

# Allowed on top of the time that a call asks to `wait`. It starts short, since a host that is lost or frozen refuses
# nothing and its successor may be up already, and it doubles for a server that is merely slow.
_FIRST_ANSWER_SECONDS, _ANSWER_SECONDS = 3.0, 30.0


@asynccontextmanager
async def connect(interface: type, name: str, locate: Callable[[], Endpoint], patience: float) -> AsyncIterator[Any]:
    """An object with the interface's methods.

    A call that gets no answer is sent again for `patience` seconds, to wherever `locate` then points, so every
    method must be idempotent. A stream is tried once and has no deadline: only its caller knows where to resume.
    """
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_ANSWER_SECONDS)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
        caller = _Caller(session, name, locate, patience)
        yield SimpleNamespace(**{path: caller.stub(path, method) for path, method in methods_of(interface).items()})


class _Caller:
    def __init__(
        self, session: aiohttp.ClientSession, name: str, locate: Callable[[], Endpoint], patience: float
    ) -> None:
        self._session = session
        self._name = name
        self._locate = locate
        self._patience = patience
        self._endpoint: Endpoint | None = None

    def stub(self, path: str, method: Method) -> Callable[..., Any]:
        send = self._frames if method.streams else self._call
        return lambda *values, **named: send(path, method, method.bind(values, named))

    async def _call(self, path: str, method: Method, arguments: dict[str, Any]) -> Any:
        deadline, pause, allowed = None, 0.02, _FIRST_ANSWER_SECONDS
        while True:
            sent = time.monotonic()
            try:
                async with self._post(path, arguments, arguments.get("wait", 0) + allowed) as response:
                    return method.result.decode(await response.read())
            except UnavailableError:
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline:
                    raise
            if time.monotonic() - sent >= allowed:
                allowed = min(2 * allowed, _ANSWER_SECONDS)
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.25)

    async def _frames(self, path: str, method: Method, arguments: dict[str, Any]) -> AsyncGenerator[Any, None]:
        async with self._post(path, arguments, None) as response:
            while size := int.from_bytes(await response.content.readexactly(4)):
                yield method.result.decode(await response.content.readexactly(size))
            self._check(*msgpack.decode(await response.content.read()))

    def _check(self, status: int, text: str) -> None:
        if status != 200:
            self._endpoint = None
            if status in ERRORS:
                raise ERRORS[status](text)
            raise (RefusedError if status == 401 else UnavailableError)(f"{self._name} answered {status}: {text}")

    @asynccontextmanager
    async def _post(
        self, path: str, arguments: dict[str, Any], seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        body = aiohttp.BytesPayload(msgpack.encode(arguments))
        if (body.size or 0) > MAX_BODY_BYTES:
            raise InputError(f"a request to {self._name} may hold at most {MAX_BODY_BYTES >> 20} MiB")
        endpoint = self._endpoint = self._endpoint or await asyncio.to_thread(self._locate)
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

"""The serving side. Nothing but a public page is given, and no body is read, without a token."""

import logging
import secrets
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from msgspec import msgpack

from rollbook.infra.rpc.wire import ERRORS, MAX_BODY_BYTES, Listener, Page, methods_of
from rollbook.schemas.errors import InputError, describe

_PASSED_ON = tuple(ERRORS.values())
logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve(
    interface: type, target: object, tokens: Sequence[str], listener: Listener, pages: Mapping[str, Page]
) -> AsyncIterator[str]:
    """Serve `target` to callers that hold one of the tokens. Gives the URL at which other hosts reach it."""
    methods = methods_of(interface)
    handlers = {name: getattr(target, name) for name in methods}
    accepted = [f"Bearer {token}".encode() for token in tokens]

    async def handle(request: web.Request) -> web.StreamResponse:
        name = request.match_info["name"]
        page = pages.get(name) if request.method in ("GET", "HEAD") else None
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not (page and page.public) and not any(secrets.compare_digest(offered, token) for token in accepted):
            return web.Response(status=401, text="wrong or missing token")
        if page:
            status, text = await page.render()
            return web.Response(status=status, text=text)
        if name not in methods or request.method != "POST":
            return web.Response(status=404, text="no such method")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            return web.Response(status=413, text=f"a request may hold at most {MAX_BODY_BYTES >> 20} MiB")
        try:
            arguments = msgspec.structs.asdict(methods[name].arguments.decode(await request.read()))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, web.RequestPayloadError) as error:
            return web.Response(status=400, text=f"bad request to {name}: {describe(error)}")
        if methods[name].streams:
            return await _stream(request, handlers[name](**arguments))
        try:
            return web.Response(body=msgpack.encode(await handlers[name](**arguments)))
        except _PASSED_ON as error:
            return web.Response(status=_status(error), text=describe(error))

    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.router.add_route("*", "/{name}", handle)
    async with listening(application, listener) as url:
        yield url


@asynccontextmanager
async def listening(application: web.Application, listener: Listener) -> AsyncIterator[str]:
    runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *listener, backlog=4096).start()
        except OSError as error:
            raise InputError(f"cannot listen on {listener.host}, port {listener.port}: {error.strerror}") from None
        host, port = runner.addresses[0][:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        await runner.cleanup()


def _status(error: Exception) -> int:
    return next(code for code, kind in ERRORS.items() if isinstance(error, kind))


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
        logger.debug("a caller hung up in mid-stream")
    return response

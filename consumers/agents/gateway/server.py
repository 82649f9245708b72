"""Where the gateway listens, and whom it lets in. No body is read without the key of a running episode."""

import logging
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rollbook.consumers.agents.chat import Chat
from rollbook.consumers.agents.gateway.completions import COMPLETIONS
from rollbook.consumers.agents.gateway.dialect import MODEL, encode
from rollbook.consumers.agents.gateway.exchange import MAX_BODY_BYTES, Admission, Exchange, refusal
from rollbook.consumers.agents.gateway.messages import MESSAGES
from rollbook.schemas.errors import InputError

_HOST = "127.0.0.1"
_BACKLOG = 4096
_DIALECTS = {"/v1/chat/completions": COMPLETIONS, "/v1/messages": MESSAGES}
_SERVED = f"the gateway serves POST {', POST '.join(_DIALECTS)} and GET /v1/models"
# With the fields of both APIs, which list models at the same path.
_MODEL = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}
_MODEL |= {"type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
_MODELS = encode({"object": "list", "data": [_MODEL], "has_more": False, "first_id": MODEL, "last_id": MODEL})


def _our_fault(record: logging.LogRecord) -> bool:
    """Broken HTTP is answered with a 400. It is no reason to let an agent fill the worker's log with tracebacks."""
    return not (record.exc_info and isinstance(record.exc_info[1], (HttpProcessingError, web.RequestPayloadError)))


logger = logging.getLogger(__name__)
logger.addFilter(_our_fault)


class Gateway:
    """Serves while it is entered, on loopback and on a Unix socket. All of it runs on the event loop that entered it.

    `url` is the base URL for Anthropic's clients. OpenAI's take it with `/v1` added.
    """

    port: int
    url: str
    socket: Path

    def __init__(self, keep_alive_seconds: float = 10.0) -> None:
        self._keep_alive_seconds = keep_alive_seconds
        self._admitted: dict[str, Admission] = {}

    async def __aenter__(self) -> Self:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            application, handler_cancellation=True, logger=logger, access_log=None, shutdown_timeout=0.1
        )
        async with AsyncExitStack() as stack:
            self.socket = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbook-"))) / "gateway"
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, _HOST, 0, backlog=_BACKLOG).start()
            self.port = runner.addresses[0][1]
            self.url = f"http://{_HOST}:{self.port}"
            try:
                await web.UnixSite(runner, self.socket, backlog=_BACKLOG).start()
            except OSError as error:
                raise InputError(f"cannot listen on {self.socket}: {error}; set TMPDIR to another folder") from None
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        for admission in self._admitted.values():
            admission.end()
        await self._stack.aclose()

    @contextmanager
    def admit(self, chat: Chat) -> Iterator[str]:
        """A key that reaches `chat` until the block ends. Calls that are still running then are cancelled."""
        key = f"rb-{secrets.token_hex(24)}"
        self._admitted[key] = Admission(chat)
        try:
            yield key
        finally:
            self._admitted.pop(key).end()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path, headers = request.path, request.headers
        dialect = _DIALECTS.get(path) or (MESSAGES if "anthropic-version" in headers else COMPLETIONS)
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        admission = self._admitted.get(bearer) or self._admitted.get(headers.get("x-api-key", ""))
        if admission is None:
            return refusal(dialect, "key", "the API key is not that of a running episode")
        if request.method == "POST" and path in _DIALECTS:
            return await Exchange(request, dialect, admission).answer(self._keep_alive_seconds)
        if request.method == "GET" and path == "/v1/models":
            return web.Response(body=_MODELS, content_type="application/json")
        return refusal(dialect, "path", _SERVED)

"""One request for a turn. No header is sent before there is something to say, so an early failure has its status."""

import asyncio
import logging

from aiohttp import web

from rollbook.consumers.agents.chat import Chat, Field
from rollbook.consumers.agents.gateway.dialect import Dialect, Fault, Stream
from rollbook.schemas.errors import InputError, LimitError, describe

MAX_BODY_BYTES = 16 << 20
MAX_REQUESTS = 32  # of one key at once; the bodies of the rest wait unread
_STATUS = {"request": 400, "limit": 400, "key": 401, "path": 404, "size": 413, "server": 500}
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
logger = logging.getLogger(__name__)


class Admission:
    """An episode's right to the gateway."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.room = asyncio.Semaphore(MAX_REQUESTS)
        self.running: set[asyncio.Task[bytes]] = set()
        self.ended = False

    def end(self) -> None:
        self.ended = True
        for task in self.running:
            task.cancel()


def refusal(dialect: Dialect, fault: Fault, text: str) -> web.Response:
    body, headers = dialect.error(fault, text), {"x-should-retry": "false"}
    return web.Response(status=_STATUS[fault], body=body, content_type="application/json", headers=headers)


class Exchange:
    """The turn is taken in a task of its own, so a client that reads slowly never holds up its episode."""

    def __init__(self, request: web.Request, dialect: Dialect, admission: Admission) -> None:
        self._request, self._dialect, self._admission = request, dialect, admission
        self._stream: Stream | None = None
        self._response: web.StreamResponse | None = None
        self._unsent: list[bytes] = []
        self._heard: dict[Field, int] = {"reasoning_content": 0, "content": 0}
        self._news = asyncio.Event()

    async def answer(self, keep_alive_seconds: float) -> web.StreamResponse:
        task = asyncio.create_task(self._take_turn())
        self._admission.running.add(task)
        task.add_done_callback(self._finished)
        try:
            while not task.done():
                await self._wait(keep_alive_seconds)
                if self._unsent and not task.done():
                    await self._send(b"")
            return await self._conclude(task)
        except ConnectionError:
            return self._response or web.Response()
        finally:
            task.cancel()

    async def _take_turn(self) -> bytes:
        """The body of the answer, or the last events of its stream."""
        async with self._admission.room:
            turn = self._dialect.read(await self._body())
            self._stream = self._dialect.stream(turn) if turn.stream else None
            listener = self._hear if turn.stream else None
            reply = await self._admission.chat.chat(
                turn.messages, turn.tools, max_tokens=turn.max_tokens, stop=turn.stop, listener=listener
            )
        if self._stream is None:
            return self._dialect.whole(turn, reply)
        for field, length in self._heard.items():
            self._hear(field, (reply.message.get(field) or "")[length:])
        return self._stream.end(reply)

    async def _body(self) -> bytes:
        if (size := self._request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size)
        try:
            return await self._request.read()
        except web.RequestPayloadError:
            raise InputError("the request's body is not encoded as its headers say") from None

    def _hear(self, field: Field, text: str) -> None:
        assert self._stream
        self._heard[field] += len(text)
        if text and (event := self._stream.text(field, text)):
            self._unsent.append(event)
            self._news.set()

    def _finished(self, task: asyncio.Task[bytes]) -> None:
        self._admission.running.discard(task)
        self._news.set()
        if not task.cancelled() and (error := task.exception()):
            logger.debug("a turn failed", exc_info=error)

    async def _wait(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._news.wait()
        except TimeoutError:
            if self._stream:
                self._unsent.append(self._stream.keep_alive())
        self._news.clear()

    async def _send(self, last: bytes) -> web.StreamResponse:
        assert self._stream
        events, self._unsent = [*self._unsent, last], []
        if self._response is None:
            events.insert(0, self._stream.begin())
            if last:
                return web.Response(body=b"".join(events), headers=_STREAM_HEADERS)
            self._response = web.StreamResponse(headers=_STREAM_HEADERS)
            await self._response.prepare(self._request)
        await (self._response.write_eof if last else self._response.write)(b"".join(events))
        return self._response

    async def _conclude(self, task: asyncio.Task[bytes]) -> web.StreamResponse:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None:
            if self._stream:
                return await self._send(task.result())
            return web.Response(body=task.result(), content_type="application/json")
        if self._stream and self._response is not None:
            return await self._send(self._stream.fail(self._dialect.error(*self._explain(error))))
        return refusal(self._dialect, *self._explain(error))

    def _explain(self, error: BaseException) -> tuple[Fault, str]:
        if isinstance(error, LimitError):
            return "limit", str(error) or "the episode has no turns or tokens left"
        if isinstance(error, InputError):
            return "request", describe(error)
        if isinstance(error, web.HTTPRequestEntityTooLarge):
            return "size", f"a request may hold at most {MAX_BODY_BYTES >> 20} MiB"
        if self._admission.ended:
            return "key", "the episode of this key has ended"
        # The error's text may name the run's files and hosts, which a sandboxed agent is not to learn.
        return "server", f"the turn failed with {type(error).__name__}"

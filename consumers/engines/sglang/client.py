"""SGLang's HTTP interface, as of 1.0.1."""

import asyncio
import base64
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import msgspec
import numpy as np
from msgspec import Struct

from rollbook.consumers.engines.engine import Draw, Piece, Request
from rollbook.schemas.errors import InputError, UnavailableError, describe
from rollbook.schemas.records import FinishReason, Version

API_KEY, ADMIN_KEY = "ROLLBOOK_SGLANG_API_KEY", "ROLLBOOK_SGLANG_ADMIN_KEY"  # environment variables
_ANSWER_SECONDS = 30.0
_FINISHES: dict[str, FinishReason] = {"stop": "stop", "length": "length"}


class Address(NamedTuple):
    url: str
    api_key: str | None
    admin_key: str | None


class RefusedError(UnavailableError):
    """The server answered, and said no."""


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    weight_version: str | None = None
    completion_tokens: int = 0
    output_token_logprobs: list[msgspec.Raw] = []
    finish_reason: _Finish | None = None
    routed_experts: str | None = None


class _Problem(Struct):
    message: str = ""
    code: int = 400


class _Event(Struct):
    meta_info: _Meta | None = None
    error: _Problem | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_token = msgspec.json.Decoder(tuple[float | None, int, Any]).decode


def label(version: Version) -> str:
    """What a server calls the weights that it holds."""
    return f"{version.id}-{version.hash}"


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator["Client"]:
    # SGLang closes a connection after 5 idle seconds, and a request sent as it does so would fail.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as session:
        yield Client(session, address)


class Client:
    def __init__(self, session: aiohttp.ClientSession, address: Address) -> None:
        self._session, self._address = session, address
        self.url = address.url

    async def get(self, path: str, seconds: float = _ANSWER_SECONDS) -> Any:
        async with self._request("GET", path, None, seconds, admin=False) as response:
            return await response.json(content_type=None)

    async def expect(self, version: Version) -> None:
        if (found := (await self.get("model_info")).get("weight_version")) != label(version):
            raise RefusedError(self._changed(found))

    async def command(self, path: str, body: dict[str, Any] | None = None, seconds: float = _ANSWER_SECONDS) -> bytes:
        async with self._request("POST", path, body or {}, seconds, admin=True) as response:
            return await response.read()

    async def generate(
        self, request: Request, draw: Draw, version: Version, *, experts: bool
    ) -> AsyncGenerator[Piece, None]:
        """One sample's pieces, all of `version`. If the server aborts it, the stream just ends."""
        body = _body(request, draw, version, experts)
        have = 0
        async with self._request("POST", "generate", body, None, admin=False) as response:
            async for meta in _events(response):
                if meta.completion_tokens > have and meta.weight_version != label(version):
                    raise UnavailableError(self._changed(meta.weight_version))
                yield _piece(draw.index, meta, meta.completion_tokens - have, version)
                have = max(have, meta.completion_tokens)
                if meta.finish_reason:
                    await response.read()  # to its end, so that the connection can be used again
                    return
        raise UnavailableError(f"{self.url} broke off a reply")

    def _changed(self, found: str | None) -> str:
        return f"{self.url} has been restarted, or given other weights: it calls them {found}"

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object, seconds: float | None, *, admin: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = (self._address.admin_key if admin else None) or self._address.api_key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else aiohttp.BytesPayload(msgspec.json.encode(body))
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.request(
                    method, f"{self.url}/{path}", data=data, headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status in (401, 403):
                    flag, variable = ("--admin-api-key", ADMIN_KEY) if admin else ("--api-key", API_KEY)
                    raise InputError(
                        f"{self.url} refused /{path}: set {variable} to the {flag} that it was started with"
                    )
                if response.status != 200:
                    kind = InputError if (path, response.status) == ("generate", 400) else RefusedError
                    text = (await response.text(errors="replace"))[:500]
                    raise kind(f"{self.url}/{path} answered {response.status}: {text}")
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            raise UnavailableError(f"{self.url} did not answer /{path}: {describe(error)}") from None


def _body(request: Request, draw: Draw, version: Version, experts: bool) -> dict[str, Any]:
    return {
        "rid": secrets.token_hex(16),  # new and of one length: SGLang aborts by prefix, and remembers past aborts
        "input_ids": request.prompt + draw.tokens,
        "sampling_params": {
            "max_new_tokens": draw.max_new_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": -1,  # these three, so that a server's own defaults cannot change the distribution
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": request.stop_tokens,
            "ignore_eos": not request.stop_tokens,
            "sampling_seed": draw.seed,
        },
        "stream": True,
        "return_logprob": True,
        "cache_salt": label(version),  # no prefix is reused from other weights
    } | ({"return_routed_experts": True, "routed_experts_start_len": draw.routed} if experts else {})


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[_Meta]:
    while line := await response.content.readline(max_line_length=1 << 30):
        if line.startswith(b"data: {"):
            event = _decode_event(line[6:])
            problem = _Problem(event.error) if isinstance(event.error, str) else event.error
            if problem:
                raise (InputError if problem.code == 400 else RefusedError)(problem.message)
            if event.meta_info:
                yield event.meta_info


def _piece(index: int, meta: _Meta, count: int, version: Version) -> Piece:
    """The event's last `count` tokens. That is right whether the server streams all tokens or only the new ones."""
    entries = [_decode_token(entry) for entry in meta.output_token_logprobs[-count:]] if count > 0 else []
    logprobs = [entry[0] for entry in entries if entry[0] is not None]
    finish = meta.finish_reason or _Finish("")
    if len(logprobs) < count or finish.status_code:
        return Piece(index, [], [], version.id, version.step, error=finish.message or "a token came with no logprob")
    experts = np.frombuffer(base64.b64decode(meta.routed_experts or ""), "<i4").astype("<i2").tobytes()
    tokens = [entry[1] for entry in entries]
    return Piece(index, tokens, logprobs, version.id, version.step, _FINISHES.get(finish.type), None, experts)

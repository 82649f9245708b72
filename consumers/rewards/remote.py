"""A reward behind HTTP. It tells a sample that the service cannot score from a service that can score nothing."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

import aiohttp
import msgspec
from msgspec import Raw

from rollbook.consumers.rewards import outcomes
from rollbook.consumers.rewards.messages import Outcome
from rollbook.consumers.rewards.waiting import Watch, outlast, pauses, together
from rollbook.schemas.config.rollout import Part, RewardConfig
from rollbook.schemas.errors import InputError, UnavailableError, describe, redacted
from rollbook.schemas.samples import Group

TOKEN_VARIABLE = "ROLLBOOK_REWARD_TOKEN"


class _DoubtfulError(Exception):
    """A failure that may be the service's or the sample's."""


class Remote:
    def __init__(self, session: aiohttp.ClientSession, url: str, part: Part, config: RewardConfig) -> None:
        self._session, self._url, self._part, self._config = session, url, part, config
        self._places = asyncio.Semaphore(config.requests)
        self._known_good: bytes | None = None

    async def run(self, group: Group, watch: Watch) -> list[Outcome]:
        async def one(text: str) -> Outcome:
            fields = {"prompt": Raw(group.prompt), "response": text, "label": Raw(group.label)}
            body = msgspec.json.encode(self._part.options | fields)
            outcome = await outlast(partial(self._ask, body), self._config.outage_seconds, watch)
            watch(None)
            return outcome

        return await together(one(sample.text) for sample in group.samples)

    async def _ask(self, body: bytes) -> Outcome:
        """A failure counts against the sample only if the service then scores one that it has scored before."""
        failures, waits = 0, pauses()
        while True:
            try:
                return await self._post(body)
            except _DoubtfulError as error:
                if not await self._works():
                    raise UnavailableError(f"{self._url} {error}") from None
                failures += 1
                if failures > self._config.retries:
                    return Outcome(error=f"{error} (tried {failures} times)")
            await asyncio.sleep(next(waits))

    async def _works(self) -> bool:
        try:
            return self._known_good is not None and not (await self._post(self._known_good)).error
        except _DoubtfulError:
            return False

    async def _post(self, body: bytes) -> Outcome:
        seconds, data = self._config.timeout_seconds, bytearray()
        try:
            async with (
                self._places,
                asyncio.timeout(seconds),
                self._session.post(self._url, data=body, allow_redirects=False) as response,
            ):
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > outcomes.MAX_EXTRAS_BYTES:
                        return Outcome(error="answered with more than 1 MiB")
        except aiohttp.ClientConnectorError as error:
            raise UnavailableError(f"{self._url} cannot be reached: {describe(error.os_error)}") from None
        except TimeoutError:
            raise _DoubtfulError(f"took more than {seconds:g} s") from None
        except aiohttp.ClientError as error:
            raise _DoubtfulError(f"broke off: {describe(error)}") from None
        outcome = self._read(response.status, data)
        if not outcome.error:
            self._known_good = body
        return outcome

    def _read(self, status: int, data: bytearray) -> Outcome:
        if status // 100 == 2:
            try:
                return outcomes.of_reward(msgspec.json.decode(data), self._part.key)
            except (ValueError, OverflowError, RecursionError):
                return Outcome(error=f"answered {_excerpt(data)!r}, which is not a reward in JSON")
        cause = f"answered {status}: {_excerpt(data)}".removesuffix(": ")
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            raise UnavailableError(f"{self._url} {cause}")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
            raise _DoubtfulError(cause)
        return Outcome(error=f"{cause}; is {TOKEN_VARIABLE} right?" if status == HTTPStatus.UNAUTHORIZED else cause)


def _excerpt(data: bytearray) -> str:
    return " ".join(redacted(data.decode(errors="replace")).split())[:200]


@asynccontextmanager
async def remote(url: str, part: Part, config: RewardConfig) -> AsyncIterator[Remote]:
    headers = {"Content-Type": "application/json"}
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        if not token.isprintable():
            raise InputError(f"{TOKEN_VARIABLE} must be one line of text")
        headers["Authorization"] = f"Bearer {token}"
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        yield Remote(session, url, part, config)

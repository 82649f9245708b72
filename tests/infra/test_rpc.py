import asyncio
from collections.abc import AsyncGenerator

import aiohttp
import pytest

from rollbook.infra import rpc
from rollbook.schemas.errors import FencedError, InputError, UnavailableError
from tests.support.runs import served


class Counter:
    def __init__(self):
        self.closed = False

    async def add(self, a: int, b: int = 1) -> int:
        if a < 0:
            raise FencedError("too low")
        return a + b

    async def count(self, to: int, fail_at: int = 5) -> AsyncGenerator[int, None]:
        try:
            for number in range(to):
                yield number
                if number == fail_at:
                    raise UnavailableError("too high")
                await asyncio.sleep(0.001)
        finally:
            self.closed = True


async def test_calls_streams_and_errors_cross_the_wire():
    async with served(Counter, Counter()) as endpoint, rpc.connect(Counter, "it", lambda: endpoint, 0) as remote:
        assert endpoint.url.startswith("http://127.0.0.1:")
        assert (await remote.add(1), await remote.add(1, b=5)) == (2, 6)
        assert [number async for number in remote.count(3)] == [0, 1, 2]
        with pytest.raises(FencedError, match="too low"):
            await remote.add(-1)
        with pytest.raises(InputError, match="Expected `int`"):
            await remote.add("one")


async def test_an_error_in_mid_stream_follows_what_came_before_it():
    numbers = []
    async with served(Counter, Counter()) as endpoint, rpc.connect(Counter, "it", lambda: endpoint, 0) as remote:
        with pytest.raises(UnavailableError, match=r"^too high$"):
            async for number in remote.count(9):
                numbers.append(number)
    assert numbers == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer guess"}, {"Authorization": "Bearer \xe9"}])
async def test_a_call_without_the_token_is_refused(headers):
    async with served(Counter, Counter()) as endpoint, aiohttp.ClientSession() as session:
        assert (await session.post(f"{endpoint.url}/add", headers=headers)).status == 401


async def test_closing_a_stream_cancels_it_on_the_server():
    target = Counter()
    async with served(Counter, target) as endpoint, rpc.connect(Counter, "it", lambda: endpoint, 0) as remote:
        stream = remote.count(10**6, fail_at=-1)
        await anext(stream)
        await stream.aclose()
        async with asyncio.timeout(5):
            while not target.closed:
                await asyncio.sleep(0.01)
    assert target.closed


async def test_a_call_waits_for_a_server_to_come_up_but_not_for_ever():
    endpoints = []

    def locate():
        if not endpoints:
            raise UnavailableError("it is not running")
        return endpoints[0]

    async with rpc.connect(Counter, "it", locate, 0.05) as remote:
        with pytest.raises(UnavailableError, match="not running"):
            await remote.add(1)
    async with rpc.connect(Counter, "it", locate, 10) as remote:
        call = asyncio.create_task(remote.add(1))
        await asyncio.sleep(0.05)
        async with served(Counter, Counter()) as endpoint:
            endpoints.append(endpoint)
            assert await call == 2

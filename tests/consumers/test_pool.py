import asyncio
from contextlib import aclosing

import pytest

from rollbook.consumers.engines import pool as pool_module
from rollbook.consumers.engines.engine import Draw, EngineState, Request
from rollbook.infra import locks
from rollbook.schemas.errors import UnavailableError
from tests.support.fakes import FakeEngine
from tests.support.queues import until
from tests.support.runs import collect, pool_of, running, tokens_of


class FakeMember(FakeEngine):
    def __init__(self):
        super().__init__()
        self.samples, self.fault, self.asked = 0, None, 0
        self.awake = asyncio.Event()
        self.awake.set()

    async def state(self):
        await self.awake.wait()
        self.asked += 1
        return EngineState(self.version, self.samples, self.fault)


@pytest.fixture
def members():
    return {"a": FakeMember(), "b": FakeMember()}


@pytest.fixture
async def pool(members, monkeypatch):
    monkeypatch.setattr(pool_module, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(pool_module, "ANSWER_SECONDS", 0.3)
    pool = pool_of(members)
    async with running(pool.run()):
        await noticed(members)
        yield pool


async def noticed(members):
    asked = {name: member.asked for name, member in members.items()}
    await until(lambda: all(members[name].asked > count for name, count in asked.items()))


def request(affinity="", samples=1):
    return Request([1], [Draw(index, index, [], 5) for index in range(samples)], affinity=affinity)


def counts(members):
    return [len(member.requests) for member in members.values()]


async def test_a_group_goes_whole_to_the_engine_with_the_fewest_samples(pool, members):
    await asyncio.gather(*(collect(pool, request(samples=samples)) for samples in (8, 2, 2, 2)))
    assert sorted(counts(members)) == [1, 3]


async def test_the_load_from_other_workers_counts(pool, members):
    members["a"].samples = 50
    await noticed(members)
    await asyncio.gather(*(collect(pool, request()) for _ in range(5)))
    assert counts(members) == [0, 5]


async def test_a_conversation_stays_on_its_engine_until_that_fails(pool, members):
    members["a"].samples = 50
    await noticed(members)
    await collect(pool, request("talk"))
    members["b"].samples = 500
    await noticed(members)
    await collect(pool, request("talk"))
    assert counts(members) == [0, 2]
    members["b"].fault = "paused"
    await noticed(members)
    await collect(pool, request("talk"))
    assert counts(members) == [1, 2]


async def test_engines_join_and_leave(pool, members):
    members["a"].fault = members["b"].fault = "gone"
    await noticed(members)
    with pytest.raises(UnavailableError, match="a: gone"):
        await collect(pool, request())
    members["c"] = FakeMember()
    await noticed(members)
    assert len(tokens_of((await collect(pool, request()))[0])) == 5
    assert counts(members) == [0, 0, 1]


async def test_a_request_waits_for_whichever_engine_loads_first_and_says_so(pool, members):
    members["a"].version = members["b"].version = None
    await noticed(members)
    async with aclosing(pool.generate(request())) as stream:
        assert await anext(stream) == []
        members["b"].version = 3
        assert {piece.version async for frame in stream for piece in frame} == {3}


async def test_a_frozen_engine_gives_up_its_requests_and_comes_back(pool, members):
    members["b"].fault = "busy"
    await noticed(members)
    members["a"].hook = lambda *_: members["a"].awake.wait()
    members["a"].awake.clear()
    with pytest.raises(UnavailableError, match="a: it has stopped answering"):
        await collect(pool, request())
    members["a"].awake.set()
    await noticed(members)
    assert len(tokens_of((await collect(pool, request()))[0])) == 5


async def test_engines_update_in_turn_but_do_not_wait_for_ever(tmp_path):
    inside = []

    async def update(seconds):
        async with locks.turn(tmp_path / "turn", seconds):
            inside.append(1)
            await asyncio.sleep(0.05)
            most = len(inside)
            inside.pop()
            return most

    assert await asyncio.gather(*(update(30) for _ in range(3))) == [1, 1, 1]
    assert await asyncio.gather(update(30), update(0)) == [2, 1]

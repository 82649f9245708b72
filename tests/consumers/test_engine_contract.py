import asyncio
from contextlib import AsyncExitStack

import pytest

from rollbook.consumers.engines.engine import Draw, Engine, Request
from rollbook.infra import rpc
from rollbook.schemas.errors import InputError
from tests.support.fakes import FakeEngine
from tests.support.runs import collect, local_engine, logprobs_of, pool_of, running, served, tokens_of
from tests.support.sglang import attached

PROMPT = [1, 40, 41, 42]


@pytest.fixture(params=["fake", "local", "local over HTTP", "pool", pytest.param("SGLang", marks=pytest.mark.sglang)])
async def engine(request, tiny_model, tmp_path):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if request.param == "fake":
            yield FakeEngine()
        elif request.param == "SGLang":
            yield (await enter(attached(request.getfixturevalue("sglang_server"), tiny_model, tmp_path))).engine
        elif request.param == "pool":
            members = {name: await enter(local_engine(tiny_model)) for name in "ab"}
            pool = pool_of(members)
            await enter(running(pool.run()))
            await pool.joined.wait()
            yield pool
        elif request.param == "local":
            yield await enter(local_engine(tiny_model))
        else:
            endpoint = await enter(served(Engine, await enter(local_engine(tiny_model))))
            yield await enter(rpc.connect(Engine, "it", lambda: endpoint, 0))


async def draw(engine, seed=1, tokens=(), limit=12, **options):
    return (await collect(engine, Request(PROMPT, [Draw(0, seed, list(tokens), limit)], **options)))[0]


async def test_each_sample_gets_its_own_number_of_tokens_with_logprobs(engine):
    found = await collect(engine, Request(PROMPT, [Draw(3, 1, [], 5), Draw(7, 2, [], 1)]))
    for index, limit in ((3, 5), (7, 1)):
        pieces = found[index]
        assert len(tokens_of(pieces)) == len(logprobs_of(pieces)) == limit
        assert max(logprobs_of(pieces)) <= 0
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


async def test_the_seed_alone_decides_the_tokens(engine):
    alone = tokens_of(await draw(engine))
    together = [tokens_of(pieces) for pieces in await asyncio.gather(*(draw(engine, seed) for seed in (2, 1, 3)))]
    assert together[1] == alone
    assert len({tuple(tokens) for tokens in together}) == 3


async def test_a_resumed_sample_goes_on_as_it_would_have(engine):
    whole = tokens_of(await draw(engine))
    assert whole[:5] + tokens_of(await draw(engine, tokens=whole[:5], limit=7)) == whole


async def test_a_stop_token_ends_a_sample_and_is_kept(engine):
    whole = tokens_of(await draw(engine))
    pieces = await draw(engine, stop_tokens=[whole[4]])
    assert (tokens_of(pieces), pieces[-1].finish_reason) == (whole[: whole.index(whole[4]) + 1], "stop")


@pytest.mark.parametrize("prompt", [[], [1, 258], [-1]])
async def test_a_bad_prompt_is_refused_and_the_engine_lives(engine, prompt):
    with pytest.raises(InputError):
        await collect(engine, Request(prompt, [Draw(0, 1, [], 3)]))
    assert len(tokens_of(await draw(engine))) == 12


async def test_a_closed_stream_does_not_disturb_the_others(engine):
    expected = tokens_of(await draw(engine))
    stream = engine.generate(Request(PROMPT, [Draw(0, 9, [], 400)]))
    await anext(stream)
    other = asyncio.create_task(draw(engine))
    await anext(stream)
    await stream.aclose()
    assert tokens_of(await other) == expected

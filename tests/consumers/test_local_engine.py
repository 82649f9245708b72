import asyncio
import math
from collections import Counter

import pytest
import torch

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.local import sampling
from rollbook.consumers.engines.local.decoder import Decoder, Sequence
from rollbook.consumers.models import forward, loading
from rollbook.schemas.config.engines import EngineConfig
from rollbook.schemas.errors import InputError, UnavailableError
from tests.support.models import ARCHITECTURES, make_model, reference_logprobs, weights_of
from tests.support.queues import version
from tests.support.runs import collect, local_engine, logprobs_of, tokens_of


def sequences(prompt, draws, temperature=0.7):
    request = Request(prompt, draws, temperature)
    return [Sequence(request, tuple(prompt), draw, list(draw.tokens)) for draw in draws]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_engine_and_trainer_agree_with_plain_transformers_across_joins_and_versions(tmp_path, kind, device):
    folders = [make_model(tmp_path / str(seed), kind, seed) for seed in (0, 1)]
    decoder = Decoder(folders[0], EngineConfig(precision="float32"), device)
    decoder.install(weights_of(folders[0]), version(0))
    arrivals = {
        0: sequences([1, 9, 8], [Draw(0, 1, [], 9), Draw(1, 2, [], 2)]),
        2: sequences(list(range(20, 31)), [Draw(0, 3, [], 3), Draw(1, 4, [7, 7, 7], 6)])
        + sequences([5], [Draw(0, 5, [], 7)]),
    }
    pieces = {sequence: [] for joining in arrivals.values() for sequence in joining}
    for tick in range(12):
        if tick == 6:
            decoder.install(weights_of(folders[1]), version(1))
        for sequence, piece in decoder.step(arrivals.get(tick, [])):
            pieces[sequence].append(piece)
    assert not decoder.busy
    assert [piece.version for piece in pieces[arrivals[0][0]]] == [0] * 6 + [1] * 3
    expected = {s: [reference_logprobs(folder, s.prompt, s.tokens, 0.7) for folder in folders] for s in pieces}
    for sequence, found in pieces.items():
        wanted = [expected[sequence][piece.version][at] for at, piece in enumerate(found, len(sequence.draw.tokens))]
        assert len(found) == sequence.draw.max_new_tokens
        assert logprobs_of(found) == pytest.approx(wanted, abs=2e-4)

    model = loading.build(folders[1], weights_of(folders[1]), torch.float32, device)
    scores = forward.score(
        model, [s.prompt for s in pieces], [s.tokens for s in pieces], 0.7, padded=forward.can_pad(model)
    )
    assert scores.tolist() == pytest.approx([value for s in pieces for value in expected[s][1]], abs=2e-4)


@pytest.fixture
def shapes(monkeypatch):
    """The shape of each input that goes through the model."""
    seen, run = [], forward.run
    monkeypatch.setattr(forward, "run", lambda *given: seen.append(tuple(given[2].shape)) or run(*given))
    return seen


async def test_requests_share_a_batch_and_each_prompt_runs_once(tiny_model, shapes):
    requests = [Request([1] * length, [Draw(n, n, [], 3) for n in range(8)]) for length in (30, 20)]
    async with local_engine(tiny_model) as engine:
        await asyncio.gather(*(collect(engine, request) for request in requests))
    assert shapes == [(2, 30), (16, 1), (16, 1)]


async def test_limits_on_the_batch_change_no_tokens(tiny_model, shapes):
    requests = [Request([1 + n] * 30, [Draw(index, index, [], 4) for index in range(4)]) for n in range(3)]
    outcomes = []
    for limits in ({}, {"max_samples": 3, "prefill_tokens": 10}):
        shapes.clear()
        async with local_engine(tiny_model, **limits) as engine:
            found = await asyncio.gather(*(collect(engine, request) for request in requests))
        outcomes.append([tokens_of(pieces) for group in found for pieces in group.values()])
    assert outcomes[0] == outcomes[1]
    assert max(rows for rows, _ in shapes) == 3


async def test_a_request_waits_for_the_version_that_it_needs(tiny_model):
    async with local_engine(tiny_model) as engine:
        waiting = asyncio.create_task(collect(engine, Request([1], [Draw(0, 0, [], 2)], min_version=4)))
        await asyncio.sleep(0.05)
        assert not waiting.done()
        await engine.install(weights_of(tiny_model), version(4, step=3))
        assert {(piece.version, piece.step) for piece in (await waiting)[0]} == {(4, 3)}


async def test_a_request_past_the_context_is_refused(tiny_model):
    async with local_engine(tiny_model) as engine:
        with pytest.raises(InputError, match="room for 12"):
            await collect(engine, Request([1] * 500, [Draw(0, 0, [], 13)]))


async def test_a_failed_forward_pass_fails_its_requests_and_no_later_ones(tiny_model, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("out of memory")

    request = Request([1], [Draw(0, 0, [], 2)])
    async with local_engine(tiny_model) as engine:
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="out of memory"):
            patch.setattr(forward, "run", exhausted)
            await collect(engine, request)
        assert len(tokens_of((await collect(engine, request))[0])) == 2


def drawn(logits, temperature, top_p=1.0, count=4000):
    chances = [sampling.uniform(7, position) for position in range(count)]
    return sampling.sample(torch.tensor([logits] * count), [temperature] * count, [top_p] * count, chances)


def test_tokens_are_drawn_as_often_as_their_logprobs_say():
    tokens, logprobs = drawn([2.0, 1.0, -math.inf, 0.0], 2.0)
    assert set(tokens) == {0, 1, 3}
    for token, count in Counter(tokens).items():
        assert count / len(tokens) == pytest.approx(math.exp(logprobs[tokens.index(token)]), abs=0.025)


def test_top_p_cuts_the_tail_and_greedy_takes_the_best_with_the_model_s_own_logprobs():
    logits = [math.log(chance) for chance in (0.1, 0.5, 0.1, 0.3)]
    tokens, logprobs = drawn(logits, 1.0, top_p=0.7)
    assert dict(zip(tokens, logprobs, strict=True)) == pytest.approx({1: logits[1], 3: logits[3]})
    assert drawn(logits, 0.0, count=2) == ([1, 1], pytest.approx([logits[1]] * 2))


def test_logits_that_are_not_finite_give_no_finite_logprob():
    assert math.isnan(drawn([0.0, math.nan], 1.0, count=1)[1][0])

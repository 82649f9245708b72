"""Replies and settings that a real server on a CPU cannot be made to give."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.sglang import client, launcher
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.schemas.errors import InputError
from tests.support.queues import version
from tests.support.runs import FACTS, collect, tokens_of


def event(tokens, count, finish=None):
    logprobs = [[-1.0, token, None] for token in tokens]
    meta = {"weight_version": client.label(version(0)), "completion_tokens": count, "output_token_logprobs": logprobs}
    return meta | {"finish_reason": finish and {"type": finish}}


async def test_an_abort_with_no_tokens_logprobs_or_version_is_neither_an_end_nor_a_failure():
    bare = {"finish_reason": {"type": "abort"}}
    repeats_its_last = [event([7], 1), event([8], 2), event([8], 2, "abort")]
    cumulative = [event([9], 1), event([9, 10], 2, "length")]
    replies, asked = [repeats_its_last, [bare], cumulative], []

    async def generate(request):
        body = await request.json()
        asked.append((body["input_ids"], body["sampling_params"]["max_new_tokens"]))
        return web.Response(text="".join(f"data: {json.dumps({'meta_info': meta})}\n\n" for meta in replies.pop(0)))

    application, gateway = web.Application(), Gateway(FACTS, 1)
    application.router.add_post("/generate", generate)
    async with (
        TestServer(application, host="127.0.0.1") as server,
        client.connect(client.Address(f"http://127.0.0.1:{server.port}", None, None)) as gateway.client,
    ):
        gateway.serve(version(0))
        pieces = (await collect(gateway, Request([1], [Draw(0, 0, [], 4)])))[0]
    assert asked == [([1], 4), ([1, 7, 8], 2), ([1, 7, 8], 2)]
    assert tokens_of(pieces) == [7, 8, 9, 10]
    assert [(piece.finish_reason, piece.error) for piece in pieces] == [(None, None)] * 3 + [("length", None)]


def test_gpus_are_numbered_within_those_that_the_run_was_given(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert launcher._visible([2, 3]) == "2,3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    assert launcher._visible([1, 2]) == "6,7"
    with pytest.raises(InputError, match="no GPU 3"):
        launcher._visible([3])

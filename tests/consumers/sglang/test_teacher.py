import asyncio

import pytest
import torch

from rollbook.consumers.engines.sglang import client
from rollbook.consumers.trainer import teachers
from rollbook.consumers.trainer.rows import Row
from rollbook.schemas.errors import InputError
from tests.support.models import make_model
from tests.support.queues import sample
from tests.support.sglang import until_ready
from tests.support.training import batch, config, gradients, learner

pytestmark = pytest.mark.sglang


@pytest.fixture
def url(sglang_server, tiny_model, monkeypatch):
    """Of a server that holds the tiny model, whatever earlier tests gave it."""

    async def reset():
        await until_ready(sglang_server)
        async with client.connect(sglang_server.address) as direct:
            await direct.command(
                "update_weights_from_disk", {"model_path": str(tiny_model), "weight_version": "teacher"}
            )

    asyncio.run(reset())
    monkeypatch.setenv(client.API_KEY, sglang_server.address.api_key)
    return sglang_server.address.url


def test_a_served_teacher_gives_the_gradient_of_the_same_model_held_locally(url, tiny_model, tmp_path):
    student = make_model(tmp_path, seed=3)
    served, local = (learner(student, loss="distill", teacher=it, temperature=1) for it in (url, str(tiny_model)))
    for step in (1, 2):  # the second finds its prefixes in the server's cache
        groups = batch(student, temperature=1)
        assert served.step(groups, step).loss == pytest.approx(local.step(groups, step).loss, abs=1e-4)
        torch.testing.assert_close(gradients(served), gradients(local), atol=1e-4, rtol=1e-3)


def test_what_a_served_teacher_cannot_score_is_refused_and_leaves_it_alive(url, tiny_model, monkeypatch):
    def score(*tokens):
        teacher = teachers.load("train.teacher", url, config(), tiny_model, torch.device("cpu"), sharded=False)
        return teacher.score([[Row((1,), sample(0, tokens), 0)]], 1)[0]

    for tokens in ([5, 10_000], [5] * 600):
        with pytest.raises(InputError, match=r"config key train\.teacher: .* answered 400"):
            score(*tokens)
    assert score(5, 6).shape == (2,)
    monkeypatch.delenv(client.API_KEY)
    with pytest.raises(InputError, match=f"set {client.API_KEY}"):
        score(5)

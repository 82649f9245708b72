import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.local import sampling
from rollbook.consumers.models import forward
from rollbook.consumers.trainer import losses, rows
from rollbook.consumers.trainer.objective import Objective
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.hashing import digest
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Cursor
from tests.support.models import make_model, weights_of
from tests.support.queues import group, sample, version
from tests.support.runs import collect, local_engine, logprobs_of, tokens_of
from tests.support.training import (
    assert_same_gradients,
    batch,
    config,
    gradients,
    learner,
    published,
    textbook_gradient,
)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "bloom"])
def test_loss_and_gradient_are_the_textbook_s_for_any_micro_batch_size(tmp_path, kind, device):
    groups = batch(make_model(tmp_path, kind))
    loss, gradient = textbook_gradient(tmp_path, groups)
    for budget in (1, 25, 10_000):
        trained = learner(tmp_path, device, micro_batch_tokens=budget, max_gradient_norm=1e9)
        metrics = trained.step(groups, 1)
        assert metrics.loss == pytest.approx(loss, abs=1e-5)
        assert 0 < metrics.clip_fraction < 1
        assert_same_gradients(gradients(trained), gradient)


def test_micro_batches_keep_to_the_budget_and_lose_no_row():
    given = [rows.Row((n // 3,) * 10, sample(n, [5] * (1 + n)), 1.0) for n in range(9)]
    batches = list(rows.micro_batches(given, 30, shared=True))
    assert [row for it in batches for row in it] == given
    assert [len(it) for it in batches] == [3, 3, 2, 1]


def test_both_sides_give_the_same_logprob_after_temperature():
    logits = torch.tensor([[2.0, 1.0, 0.0]])
    tokens, [sampled] = sampling.sample(logits, [0.5], [1.0], [0.1])
    trained = forward.logprobs(logits, 0.5)[:, 0]
    assert (tokens, round(sampled, 3), round(trained.item(), 3)) == ([0], -0.143, -0.143)
    terms = Objective(config()).terms(trained, [rows.Row((1,), sample(0, [0], logprobs=[sampled]), 1.0)])
    assert (terms.loss, terms.mismatch) == (-1, 0)


@pytest.mark.parametrize("rewards", [[0.3] * 12, [0.3, 0.1 + 0.2], [0.7], [0.0, 0.0], [1e300] * 3])
def test_equal_rewards_and_a_group_of_one_give_no_advantage(rewards):
    assert losses.standardised(rewards) == losses.centred(rewards) == [0] * len(rewards)


def test_a_batch_with_no_advantage_leaves_the_weights_alone(tiny_model):
    trained = learner(tiny_model)
    metrics = trained.step([group(samples=[sample(n, reward=0.3) for n in range(12)]), group(samples=[sample()])], 1)
    assert (metrics.loss, metrics.gradient_norm, metrics.skipped) == (0, 0, False)
    assert digest(published(trained)) == digest(weights_of(tiny_model))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
async def test_the_trainer_computes_with_the_very_weights_that_the_engine_gets(tmp_path, kind):
    trained = learner(make_model(tmp_path, kind))
    async with local_engine(tmp_path) as engine:
        for step in (1, 2, 3):
            found = await collect(engine, Request([1, 7], [Draw(n, step * 9 + n, [], 6) for n in range(4)], 0.7))
            samples = [sample(n, tokens_of(it), n % 2, step - 1, logprobs_of(it)) for n, it in found.items()]
            metrics = trained.step([group("t", [1, 7], samples)], step)
            assert (metrics.lag, metrics.clip_fraction, metrics.reward) == (0, 0, 0.5)
            assert metrics.mismatch < 1e-5
            await engine.install(published(trained), version(step))
    assert digest(published(trained)) != digest(weights_of(tmp_path))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_steps_too_small_for_bfloat16_add_up_in_the_masters(tiny_model, precision, device):
    groups = batch(tiny_model)
    trained = learner(tiny_model, device, learning_rate=1e-6, precision=precision)
    before = trained._masters["model.norm.weight"].clone()
    for step in range(1, 6):
        trained.step(groups, step)
    assert (trained._masters["model.norm.weight"] - before).abs().median() == pytest.approx(5e-6, rel=0.2)
    assert torch.equal(
        trained.model.model.norm.weight.float(), trained._masters["model.norm.weight"].bfloat16().float()
    )


def test_training_from_a_checkpoint_gives_the_same_bits(tiny_model, store):
    batches = [batch(tiny_model, seed) for seed in range(3)]
    first, second = learner(tiny_model), learner(tiny_model)
    first.step(batches[0], 1)
    checkpoints.write(store, first.state(), Cursor(1), keep=1)
    drawn = torch.rand(1)
    second.restore(checkpoints.newest(store)[0])
    assert torch.rand(1) == drawn
    for trained in (first, second):
        trained.step(batches[1], 2)
        trained.step(batches[2], 3)
    assert digest(first.state()) == digest(second.state())


def test_a_gradient_that_is_not_finite_skips_its_step(tiny_model):
    trained = learner(tiny_model)
    before = digest(trained.state())
    poison = trained.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    assert trained.step(batch(tiny_model), 1).skipped
    assert digest(trained.state()) == before
    poison.remove()
    assert not trained.step(batch(tiny_model), 2).skipped


def test_a_step_that_wrecks_the_model_is_an_error(tiny_model):
    trained = learner(tiny_model)
    trained._masters["model.norm.weight"].fill_(3e38)
    with pytest.raises(InputError, match="neither published nor checkpointed"):
        trained.step(batch(tiny_model), 1)


def test_a_sample_with_no_reward_changes_nothing(tiny_model):
    failed = replace(sample(9, [4] * 20, None), error="the reward raised")
    groups = [replace(it, samples=[failed, *it.samples]) for it in batch(tiny_model)] + [group(samples=[failed])]
    first, second = learner(tiny_model), learner(tiny_model)
    assert replace(first.step(groups, 1), seconds=0) == replace(second.step(batch(tiny_model), 1), seconds=0)
    assert digest(first.state()) == digest(second.state())
    assert first.step([group(samples=[failed])], 2).samples == 0


def test_an_unknown_logprob_is_taken_to_be_the_trainer_s_own(tiny_model):
    unknown = [sample(n, [5, n], n, logprobs=np.full(2, np.nan)) for n in range(2)]
    metrics = learner(tiny_model).step([group(samples=unknown)], 1)
    assert (metrics.loss, metrics.clip_fraction, metrics.mismatch, metrics.skipped) == (0, 0, None, False)
    assert metrics.gradient_norm > 0


def test_threads_that_share_a_prompt_s_gradient_add_it_up_in_one_order(tiny_model):
    rng, threads = np.random.default_rng(0), torch.get_num_threads()
    groups = [group("t", (1, 2), [sample(n, rng.integers(258, size=1), rng.random()) for n in range(1500)])]
    trained, found = learner(tiny_model, learning_rate=0.0), set()
    torch.set_num_threads(2)
    try:
        for _ in range(8):
            trained.step(groups, 1)
            found.add(gradients(trained)["model.norm.weight"].numpy().tobytes())
    finally:
        torch.set_num_threads(threads)
    assert len(found) == 1

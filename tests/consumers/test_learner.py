import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.local import sampling
from rollbook.consumers.models import forward
from rollbook.consumers.models.conversion import from_torch
from rollbook.consumers.trainer import grpo
from rollbook.consumers.trainer.learner import Learner
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.hashing import digest
from rollbook.schemas.config.train import TrainConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Cursor
from rollbook.schemas.samples import MaskSpan
from tests.support.models import make_model, reference_logprobs, weights_of
from tests.support.queues import group, sample, version
from tests.support.runs import collect, local_engine, logprobs_of, tokens_of


def learner(folder, device="cpu", **config):
    config = TrainConfig(**{"learning_rate": 1e-3, "precision": "float32"} | config)
    return Learner(folder, weights_of(folder), config, 0.7, torch.device(device))


def published(learner):
    tensors, dtypes = learner.weights()
    return {name: from_torch(tensor.to(dtypes[name])) for name, tensor in tensors.items()}


def batch(folder, seed=0):
    """Off-policy enough for some tokens to be clipped, with a masked span and a group that has no advantage."""
    rng = random.Random(seed)
    groups = []
    for rewards in ([1, 0, 0], [1, 1], [0.2, 0.9, 0.4]):
        prompt, samples = rng.choices(range(258), k=rng.randint(1, 9)), []
        for index, reward in enumerate(rewards):
            tokens = rng.choices(range(258), k=1 + 3 * index)
            logprobs = [it + rng.uniform(-0.4, 0.4) for it in reference_logprobs(folder, prompt, tokens, 0.7)]
            mask = [MaskSpan(False, 2), MaskSpan(True, 5)] if index == 2 else None
            samples.append(sample(index, tokens, reward, logprobs=logprobs, mask=mask))
        groups.append(group("t", prompt, samples))
    return groups


def textbook_gradient(folder, groups):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    terms = []
    for it in groups:
        rewards = torch.tensor([float(s.reward) for s in it.samples])
        for s, advantage in zip(it.samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            logits = model(input_ids=torch.tensor([[*it.prompt_tokens, *s.tokens]])).logits[0, -len(s.tokens) - 1 : -1]
            ratio = ((logits / 0.7).log_softmax(-1)[range(len(s.tokens)), s.tokens] - torch.tensor(s.logprobs)).exp()
            terms.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)[s.loss_mask()])
    loss = torch.cat(terms).mean()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", ["llama", "mixtral", "bloom"])
def test_loss_and_gradient_are_the_textbook_s_for_any_micro_batch_size(tmp_path, kind, device):
    groups = batch(make_model(tmp_path, kind))
    loss, gradient = textbook_gradient(tmp_path, groups)
    for budget in (1, 25, 10_000):
        trained = learner(tmp_path, device, micro_batch_tokens=budget, max_gradient_norm=1e9)
        metrics = trained.step(groups, 1)
        assert metrics.loss == pytest.approx(loss, abs=1e-5)
        assert 0 < metrics.clip_fraction < 1
        torch.testing.assert_close(
            {n: m.grad.cpu() for n, m in trained._masters.items()}, gradient, atol=2e-5, rtol=1e-3
        )


def test_micro_batches_keep_to_the_budget_and_lose_no_row():
    rows = [grpo.Row((n // 3,) * 10, sample(n, [5] * (1 + n)), 1.0) for n in range(9)]
    batches = list(grpo.micro_batches(rows, 30, shared=True))
    assert [row for it in batches for row in it] == rows
    assert [len(it) for it in batches] == [3, 3, 2, 1]


def test_both_sides_give_the_same_logprob_after_temperature():
    logits = torch.tensor([[2.0, 1.0, 0.0]])
    tokens, [sampled] = sampling.sample(logits, [0.5], [1.0], [0.1])
    trained = forward.logprobs(logits, 0.5)[:, 0]
    assert (tokens, round(sampled, 3), round(trained.item(), 3)) == ([0], -0.143, -0.143)
    terms = grpo.terms(trained, [grpo.Row((1,), sample(0, [0], logprobs=[sampled]), 1.0)], 0.2)
    assert (terms.loss, terms.mismatch) == (-1, 0)


@pytest.mark.parametrize("rewards", [[0.3] * 12, [0.3, 0.1 + 0.2], [0.7], [0.0, 0.0], [1e300] * 3])
def test_equal_rewards_and_a_group_of_one_give_no_advantage(rewards):
    assert grpo.advantages(rewards) == [0] * len(rewards)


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
    assert torch.equal(trained.model.model.norm.weight.float(), before)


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

"""Each algorithm, against arithmetic on paper and against its formula written out for one sample at a time."""

import math
import shutil

import pytest
import torch

from rollbook.consumers.trainer import rows, teachers
from rollbook.consumers.trainer.objective import Objective
from rollbook.schemas.errors import InputError
from tests.support.models import make_model
from tests.support.queues import group, sample
from tests.support.training import (
    assert_same_gradients,
    backward,
    batch,
    config,
    gradients,
    learner,
    plain_logprobs,
    plain_model,
)

# A sample with reward 1 and one token, and one with reward 0 and two. The engine gave each token the probability 0.4.
NOW, OTHER = [0.5, 0.2, 0.6], [0.25, 0.4, 0.6]  # so the ratios are 1.25, 0.5 and 1.5, and the other's 0.5, 2 and 1
A, LN2, S = 0.5**0.5, math.log(2), 0.75**0.5  # the advantage's size; S is the second sample's own ratio
ON_PAPER = {
    "grpo": ({}, A * (-1.2 + 0.8 + 1.5) / 3, [0, 0, A * 1.5 / 3]),
    "by sample": ({"average": "samples"}, A * (-1.2 + (0.8 + 1.5) / 2) / 2, [0, 0, A * 1.5 / 4]),
    "dr_grpo": ({"loss": "dr_grpo"}, 0.5 * (-1.2 + 0.8 + 1.5) / 20, [0, 0, 0.5 * 1.5 / 20]),
    "dapo": ({"loss": "dapo"}, A * (-1.25 + 0.8 + 1.5) / 3, [-A * 1.25 / 3, 0, A * 1.5 / 3]),
    "own range": ({"clip": 0.6, "clip_high": 0.1}, A * (-1.1 + 0.5 + 1.5) / 3, [0, A * 0.5 / 3, A * 1.5 / 3]),
    "gspo": ({"loss": "gspo"}, A * (-1.0004 + 0.9997) / 2, [0, 0, 0]),
    "wide gspo": ({"loss": "gspo", "clip": 0.2}, A * (-1.2 + S) / 2, [0, A * S / 4, A * S / 4]),
    "truncated": ({"importance_cap": 1.3}, A * (-1.25 + 0.5 + 1.3) / 3, [-A * 1.25 / 3, A * 0.5 / 3, A * 1.3 / 3]),
    "kl": ({"kl": 0.1}, (A * 1.1 + 0.1 * (LN2 - 0.5 + 1 - LN2)) / 3, [0.05 / 3, -0.1 / 3, A * 1.5 / 3]),
    "distill": ({"loss": "distill", "teacher": "t"}, LN2 * (1.25 - 0.5) / 3, [LN2 * 1.25 / 3, -LN2 * 0.5 / 3, 0]),
}


@pytest.mark.parametrize(("settings", "loss", "gradient"), ON_PAPER.values(), ids=ON_PAPER)
def test_a_loss_and_its_gradient_are_those_worked_out_on_paper(settings, loss, gradient):
    objective, logprobs = Objective(config(**settings)), torch.tensor(NOW).log().requires_grad_()
    samples = [sample(n, [5] * (n + 1), 1 - n, logprobs=[math.log(0.4)] * (n + 1)) for n in range(2)]
    given = rows.rows_of([group(samples=samples)], objective.advantages)
    other = torch.tensor(OTHER).log()
    found = objective.terms(logprobs, given, other, other).loss / objective.divisor(rows.totals(given))
    found.backward()
    assert (found.item(), *logprobs.grad.tolist()) == pytest.approx([loss, *gradient], abs=2e-6)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=5)


def surrogate(ratio, advantage, low=0.8, high=1.2):
    return -torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)


# A sample's part of the loss, from its logprobs now, the engine's, the other model's, and its reward less the mean and
# in standard deviations. The batch has 9 samples and 30 trained tokens.
FORMULAS = {
    "dr_grpo": ({"loss": "dr_grpo"}, lambda p, e, o, c, a: surrogate((p - e).exp(), c).sum() / (9 * 10)),
    "gspo": (
        {"loss": "gspo", "clip": 0.1},
        lambda p, e, o, c, a: surrogate((p - e).exp().prod() ** (1 / len(p)), a, 0.9, 1.1) / 9,
    ),
    "kl": (
        {"loss": "dapo", "kl": 0.3, "reference": True},
        lambda p, e, o, c, a: (surrogate((p - e).exp(), a, high=1.28) + 0.3 * ((o - p).exp() - o + p - 1)).sum() / 30,
    ),
    "distill": (
        {"loss": "distill", "teacher": True},
        lambda p, e, o, c, a: surrogate((p - e).exp(), o - p.detach()).sum() / 30,
    ),
    "own": (
        {"loss": "mine.py:loss"},
        lambda p, e, o, c, a: -(p * (a + 1) + p.mean()).sum() / 30,
    ),
}
OWN = "def loss(t):\n    return -t.logprobs * (t.advantages + 1) - t.sample_mean(t.logprobs)\n"


@pytest.mark.parametrize(("settings", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_a_step_follows_the_formula_however_it_is_cut_up(tiny_model, teacher, tmp_path, settings, formula):
    (tmp_path / "mine.py").write_text(OWN)
    settings = {key: str(teacher) if value is True else value for key, value in settings.items()}
    model, other, parts = plain_model(tiny_model), plain_model(teacher).requires_grad_(False), []
    for it in batch(tiny_model):
        rewards = torch.tensor([float(s.reward) for s in it.samples])
        for s, centred in zip(it.samples, rewards - rewards.mean(), strict=True):
            now, theirs = (plain_logprobs(m, it.prompt_tokens, s.tokens)[s.loss_mask()] for m in (model, other))
            engine = torch.tensor(s.logprobs)[s.loss_mask()]
            parts.append(formula(now, engine, theirs, centred, centred / (rewards.std() + 1e-6)))
    loss, gradient = backward(model, sum(parts))
    for budget in (1, 10_000):
        trained = learner(
            tiny_model, micro_batch_tokens=budget, max_gradient_norm=1e9, folder=str(tmp_path), **settings
        )
        assert trained.step(batch(tiny_model), 1).loss == pytest.approx(loss, abs=1e-5, rel=1e-4)
        torch.testing.assert_close(gradients(trained), gradient, atol=1e-4, rtol=1e-3)


def test_the_reference_is_the_first_version_unless_one_is_named(tiny_model):
    plain, held = learner(tiny_model), learner(tiny_model, kl=1)
    assert (plain.step(batch(tiny_model), 1).kl, held.step(batch(tiny_model), 1).kl) == (
        None,
        pytest.approx(0, abs=1e-9),
    )
    assert_same_gradients(gradients(held), gradients(plain))
    assert held.step(batch(tiny_model), 2).kl > 0.01


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return t.logprobs.mean()", r"returned the shape \[\]; return one value for each token"),
        ("pass", "returned a NoneType"),
        ("return t.sampled.detach()", "has no gradient"),
        ("return t.teacher - 1", "in line 2, raised TypeError"),
        ("return (", "cannot be loaded: SyntaxError"),
    ],
)
def test_a_mistake_in_a_user_s_loss_is_named(tiny_model, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def loss(t):\n    {body}\n")
    with pytest.raises(InputError, match=message):
        learner(tiny_model, loss=f"{tmp_path}/mine.py:loss").step(batch(tiny_model), 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "ppo"}, "it must be grpo, dr_grpo"),
        ({"loss": "mine.py"}, "FILE.py:FUNCTION"),
        ({"loss": "distill"}, "go together"),
        ({"teacher": "t"}, "go together"),
        ({"reference": "http://me:secret@127.0.0.1:1"}, "with no password"),
        ({"reference": "http://127.0.0.1:1"}, "rollout.temperature is 0.7"),
        ({"reference": "/no/such"}, "train.reference: there is no folder"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_training(tiny_model, settings, message):
    with pytest.raises(InputError, match=message):
        teachers.check(config(**settings), tiny_model)


def test_a_teacher_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "teacher")
    text = (copy / "tokenizer.json").read_text()
    (copy / "tokenizer.json").write_text(text.replace('"e":', '"@@":').replace('"f":', '"e":').replace('"@@":', '"f":'))
    settings = {"loss": "distill", "teacher": str(copy)}
    with pytest.raises(InputError, match="is 'e' in the model and 'f' there"):
        teachers.check(config(**settings), tiny_model)
    with pytest.raises(InputError, match="another tokenizer"):
        learner(tiny_model, **settings).step([group(samples=[sample(0, range(60, 90))])], 1)

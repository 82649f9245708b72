"""The shipped configs, on the real model."""

from pathlib import Path

import pytest

import rollbook
from tests.support.commands import assert_clean, command
from tests.support.runs import write_jsonl

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(900)
@pytest.mark.xdist_group("real_model")
def test_the_demo_learns_to_add(tmp_path):
    output = command(tmp_path, "demo")
    rewards = rollbook.open(tmp_path / "runs/demo").steps().collect()["reward"]
    assert rewards[0] < 0.5  # only the first step is sampled by the untrained model
    assert rewards.tail(5).mean() >= 0.7
    assert f"{rewards[0]:.3f} before (first step), {rewards.tail(5).mean():.3f} after" in output
    assert "as whole checkpoints" in output
    assert_clean(tmp_path / "runs/demo", trained=12 * len(rewards))


@pytest.mark.slow
@pytest.mark.xdist_group("real_model")
def test_the_gsm8k_example_trains_two_steps(tmp_path):
    question = "Ada has {} jars of 12 beads. How many beads has she?"
    rows = [{"question": question.format(n), "answer": f"{n} * 12 = {12 * n}\n#### {12 * n}"} for n in range(2, 12)]
    prompts = write_jsonl(tmp_path / "problems.jsonl", rows)
    command(tmp_path, "train", ROOT / "examples/gsm8k.toml", "--set", f"prompts.path={prompts}")
    assert_clean(tmp_path / "runs/gsm8k", trained=8)

"""The shipped configs, on the real model."""

import os
from pathlib import Path

import pytest

import rollbook
from tests.support.commands import assert_clean, command

ROOT = Path(__file__).parents[2]
GSM8K = ROOT.parent / "shared/data/gsm8k_test.jsonl"


def test_the_demo_learns_to_add(tmp_path):
    output = command(tmp_path, "demo", environment=os.environ)
    rewards = rollbook.open(tmp_path / "runs/demo").steps().collect()["reward"]
    assert rewards.head(2).mean() < 0.4
    assert rewards.tail(5).mean() >= 0.7
    assert f"{rewards[0]:.3f} before (first step), {rewards.tail(5).mean():.3f} after" in output
    assert "as whole checkpoints" in output
    assert_clean(tmp_path / "runs/demo", trained=4 * len(rewards))


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="the GSM8K test split is not beside the checkout")
def test_the_gsm8k_example_trains_two_steps(tmp_path):
    command(tmp_path, "train", ROOT / "examples/gsm8k.toml", "--set", f"prompts.path={GSM8K}", environment=os.environ)
    assert_clean(tmp_path / "runs/gsm8k", trained=8)

import json
import os
from pathlib import Path

import pytest

from rollbook.consumers.rewards.maths import last_number, math
from rollbook.consumers.rewards.pool import RewardError, reward_pool
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Prompt

SOLUTIONS = os.environ.get("GSM8K_SOLUTIONS")
USER_CODE = """
import os, signal

def everything(response, label, prompt, metadata, tokens):
    print("chatter")
    signal.alarm(0)
    return len(response) + label + len(prompt) + metadata["bonus"] + sum(tokens)

async def later(response):
    return response == "yes"

def moody(response):
    while response == "hang":
        pass
    if response == "exit":
        os._exit(1)
    return eval(response)

def misnamed(completion):
    return 1
"""


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("so 3 + 4 = 7", 7, 1),
        ("7, or perhaps 8", "7", 0),
        ("no idea", "7", 0),
        ("", "0", 0),
        ("#### 1,250\n" + "and so on " * 60, "1250", 1),
        ("#### 18\nThat took 3 steps.", "She makes 9 * 2 = 18.\n#### 18", 1),
        ("The answer is $18.00 for 2 days", 18, 1),
        ("**Answer:** 9 * 2 = 18 dollars", 18.0, 1),
        ("Answer: 180", 18, 0),
        ("10-3", -3, 0),
        ("it falls to -3.", "-3", 1),
        ("it falls to -3.", "3", 0),
        ("about .5", 0.5, 1),
        (r"\boxed{5} after 12 tries", 5, 1),
        (r"\boxed{4}, no: \boxed{5}", 4, 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{\frac{1}{2}}", "2", 0),
        (r"The answer is $\sqrt{8}$.", r"2\sqrt{2}", 1),
        (r"The answer is $\sqrt{8}$.", "8", 0),
        (r"\boxed{x^2+1}", "1 + x^2", 1),
        (r"\boxed{(1, 2)}", "(2, 1)", 0),
        ("9" * 5000, 9, 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_maths_reward_compares_final_answers(response, label, reward):
    assert math(response, label) == reward


def test_last_number_takes_no_notice_of_markers():
    assert (last_number("#### 5 or 6", 6), last_number("16", 6), last_number("six", 6)) == (1, 0, 0)


@pytest.mark.parametrize("label", [None, "", [], True])
def test_a_useless_label_is_an_error_and_not_a_zero(label):
    with pytest.raises(ValueError, match="label"):
        math("1", label)


@pytest.mark.skipif(not SOLUTIONS, reason="set GSM8K_SOLUTIONS to GSM8K's example_model_solutions.jsonl")
def test_the_maths_reward_agrees_with_the_published_gsm8k_grades():
    rows = [json.loads(line) for line in Path(SOLUTIONS).read_text().splitlines()]
    graded = [(row["ground_truth"], it) for row in rows for it in row.values() if isinstance(it, dict)]
    assert len(graded) > 1000
    assert [it["solution"] for label, it in graded if math(it["solution"], label) != it["is_correct"]] == []


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    return lambda name, **options: reward_pool(RewardConfig(name, str(tmp_path), **options))


async def score(scorer, *texts):
    prompt = Prompt(b"", '"abc"', "10", '{"bonus": 100}')
    return await scorer.score(prompt, list(texts), [[1000]] * len(texts), lambda: None)


@pytest.mark.parametrize("name", ["mine:everything", "mine.everything", "mine.py:everything"])
async def test_a_user_s_function_gets_the_arguments_that_it_names(pool, name):
    async with pool(name, processes=2) as scorer:
        assert scorer.needs_label
        assert await score(scorer, "", "x\ny", "é") == [1113, 1116, 1114]


async def test_a_reward_may_be_a_coroutine_and_need_no_label(pool):
    async with pool("mine:later") as scorer:
        assert (scorer.needs_label, await score(scorer, "yes", "no")) == (False, [1, 0])


async def test_a_reward_that_fails_in_any_way_costs_only_that_sample(pool):
    faults = {
        "1 / 0": "raised ZeroDivisionError",
        "float('nan')": "returned nan",
        "float('inf')": "returned inf",
        "'1'": "returned '1'",
        "None": "returned None",
        "hang": "took more than 0.5 s",
        "exit": "process died",
    }
    async with pool("mine:moody", timeout_seconds=0.5) as scorer:
        for response, message in faults.items():
            with pytest.raises(RewardError, match=f"sample 1: the reward.*{message}"):
                await score(scorer, "1", response)
            assert await score(scorer, "0.25") == [0.25]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "it must be math, last_number"),
        ("theirs:f", "No module named 'theirs'"),
        ("mine:absent", "no attribute 'absent'"),
        ("mine:misnamed", "its parameter completion is not one of response"),
    ],
)
async def test_a_reward_that_cannot_be_loaded_names_the_cause(pool, name, message):
    with pytest.raises(InputError, match=f"reward.name.*{message}"):
        async with pool(name):
            pass

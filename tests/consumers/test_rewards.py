"""Users' functions, in real processes."""

import asyncio
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from rollbook.consumers.rewards.pool import reward_pool
from rollbook.schemas.errors import InputError
from tests.support.queues import group, sample
from tests.support.rewards import details, pool_of, reward_config, scores

PEERS = Path(os.environ.get("REWARD_PEERS", Path(sys.prefix, "peers")))
USER_CODE = """
import asyncio, multiprocessing, os, pathlib, signal, time

def everything(response, label, prompt, metadata, tokens):
    print("chatter")
    return len(response) + label + len(prompt) + metadata["bonus"] + sum(tokens)

def keywords(**given):
    return len(given["response"])

def shortest(responses, label):
    return [label * (text == min(responses, key=len)) for text in responses]

def own_loop(response):
    return asyncio.run(asyncio.sleep(0, 5))

def spawns(response):
    with multiprocessing.get_context("spawn").Pool(1) as processes:
        return processes.apply_async(own_loop, [response]).get(20)

def verl(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    return {"score": scale * (solution_str == ground_truth), "seen": [data_source, extra_info], "odd": range(2)}

async def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": (a == b) + info["index"]} for a, b, info in zip(solution_strs, ground_truths, extra_infos)]

def trl(prompts, completions, completion_ids, answer, level, log_extra, **columns):
    log_extra("seen", list(zip(prompts, completions, completion_ids, answer, level, columns["data_source"])))
    return [1.0, None]

async def slime(args, sample, **kwargs):
    assert sample.status == sample.Status.COMPLETED and sample.tokens[-sample.response_length:] == [1000]
    return {"points": (sample.response == sample.label) + sample.metadata["index"] + len(sample.prompt) + args.bonus}

async def slime_group(args, samples):
    return [len(samples) + it.index for it in samples]

class Scaled:
    def __init__(self, by):
        self.by = by
    def __call__(self, response):
        return self.by * len(response)

def moody(response):
    if response == "hang":
        pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
        while True:
            pass
    return eval(response)

def moody_group(completions, **columns):
    return eval(completions[0])

def alarmed(response):
    def ring(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, ring)
    left = signal.alarm(50)
    try:
        if response == "slow":
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(50)
    except TimeoutError:
        return -1
    return left

meeting = asyncio.Barrier(3)

async def later(response):
    if response == "meet":
        await meeting.wait()
    await asyncio.sleep(50 * (response == "wait"))
    time.sleep(50 * (response == "block"))
    return 1

def misnamed(completion):
    return 1
"""


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    return lambda **reward: pool_of(folder=str(tmp_path), **reward)


def parts(*names, **fields):
    return [{"name": f"mine:{name}", "title": name, **fields} for name in names]


async def test_a_function_in_a_module_or_a_file_gets_the_arguments_that_it_names(pool):
    names = ["mine:everything", "mine.everything", "mine.py:everything"]
    async with pool(parts=[{"name": name} for name in names], processes=2) as scorer:
        assert scorer.needs_label
        found = await details(scorer, "", "x\ny", "é", bonus=100)
    assert found == [{"rewards": dict.fromkeys(names, reward)} for reward in (1113, 1116, 1114)]


async def test_a_function_may_take_keywords_or_the_group_or_be_made_from_options(pool):
    async with pool(parts=parts("keywords", "shortest", "own_loop") + parts("Scaled", options={"by": 3})) as scorer:
        assert [it["rewards"] for it in await details(scorer, "a", "bb")] == [
            {"keywords": 1, "shortest": 10, "own_loop": 5, "Scaled": 3},
            {"keywords": 2, "shortest": 0, "own_loop": 5, "Scaled": 6},
        ]


async def test_a_file_s_functions_can_be_sent_to_a_process_that_it_spawns(pool):
    async with pool(name="mine.py:spawns") as scorer:
        assert await scores(scorer, "") == [5]


async def test_verl_s_signatures_work_and_their_extras_are_stored(pool):
    async with pool(parts=parts("verl", options={"scale": 2}) + parts("verl_batch")) as scorer:
        right, wrong = await details(scorer, "007", "7", label="007", data_source="d", extra_info={"index": 5})
    assert (right["rewards"], wrong["rewards"]) == ({"verl": 2, "verl_batch": 6}, {"verl": 0, "verl_batch": 5})
    assert right["extras"] == {"verl": {"seen": ["d", {"index": 5}], "odd": "range(0, 2)"}}


async def test_trl_s_signature_gets_columns_and_completions_in_the_prompt_s_form(pool):
    chat = [{"role": "user", "content": "hi"}]
    async with pool(name="mine:trl") as scorer:
        for prompt, completion in (("hi", "x"), (chat, [{"role": "assistant", "content": "x"}])):
            [found, _] = await details(scorer, "x", "y", prompt=prompt, level=3, data_source="d")
            assert found["extras"]["mine:trl"]["seen"] == [prompt, completion, [1000], 10, 3, "d"]
        assert await scores(scorer, "x") == ["the reward needs the column level, which the row lacks"]


async def test_none_from_trl_leaves_a_part_out_and_is_an_error_if_none_is_left(pool):
    async with pool(name="mine:moody_group") as alone, pool(parts=parts("moody_group", "keywords")) as both:
        assert await scores(alone, "[1, None]", "") == [1, "the reward returned None, so none applies"]
        assert await scores(both, "[1, None]", "ab") == [10, 2]
        assert await scores(alone, "[1]", "") == ["the reward returned 1 results for 2 samples"] * 2
        assert "not a list" in (await scores(alone, "1"))[0]
        assert "set reward.conversational" in (await scores(alone, "completions[0][0]['content']"))[0]


async def test_slime_s_signatures_work_for_a_sample_and_a_group(pool):
    async with pool(parts=parts("slime", options={"bonus": 100}, key="points") + parts("slime_group")) as scorer:
        assert not scorer.needs_label
        for metadata in ({"index": 10}, '{"index": 10}'):
            found = [it["rewards"] for it in await details(scorer, "a", "b", label="a", metadata=metadata)]
            assert found == [{"slime": 114, "slime_group": 2}, {"slime": 113, "slime_group": 3}]


async def test_parts_are_weighted_and_chosen_by_data_source():
    chosen = [
        {"name": "math", "data_source": ["openai/gsm8k", "aime*"], "weight": 2},
        {"name": "choice", "data_source": "mmlu"},
        {"name": "exact", "otherwise": True},
        {"name": "regex", "options": {"pattern": "^A"}, "weight": 0.25},
        {"name": "regex", "options": {"pattern": "!"}, "weight": -1},
    ]
    async with pool_of(parts=chosen) as scorer, pool_of(parts=chosen[:2]) as narrow:
        assert await scores(scorer, "A: 10", "9!", data_source="aime24") == [2.25, -1]
        assert await scores(scorer, "(B)", label="B", data_source="mmlu") == [1]
        assert await details(scorer, "10") == [{"rewards": {"exact": 1, "regex": 0, "regex#2": 0}}]
        assert "the reward choice raised ValueError" in (await scores(scorer, "A", data_source="mmlu"))[0]
        assert await scores(narrow, "1", data_source="x") == ["no part of reward.parts is for the data_source 'x'"]


async def test_the_over_long_penalty_falls_evenly_through_the_buffer():
    long = group(samples=[replace(sample(n, [5] * size), text="1") for n, size in enumerate((10, 80, 85, 100))])
    long = replace(long, label="1")
    async with reward_pool(reward_config(overlong_buffer=20, overlong_factor=2), max_new_tokens=100) as scorer:
        samples = (await scorer.rescore(long)).samples
    assert [it.reward for it in samples] == [1, 1, 0.5, -1]
    assert samples[2].details == '{"rewards":{"math":1.0,"overlong":-0.5}}'


async def test_a_reward_may_use_signal_alarm_and_one_left_set_is_cleared(pool):
    async with pool(name="mine:alarmed") as scorer:
        assert await scores(scorer, "quick", "quick", "slow") == [0, 0, -1]


async def test_a_reward_that_fails_in_any_way_costs_only_that_sample(pool):
    faults = {
        "1 / 0": "raised ZeroDivisionError",
        "exit(3)": "raised SystemExit",
        "float('nan')": "returned nan",
        "float('inf')": "returned inf",
        "10 ** 400": "OverflowError",
        "'1'": "returned '1'",
        "None": "returned None",
        "{'acc': 1}": "set reward.key",
        "os._exit(1)": "crashed its process",
    }
    async with pool(name="mine:moody") as scorer:
        first, *errors, last = await scores(scorer, "True", *faults, "0.25")
    assert (first, last) == (1, 0.25)
    assert [error for error, message in zip(errors, faults.values(), strict=True) if message not in error] == []


async def test_a_pool_of_two_kills_five_endless_graders_and_scores_the_sixth(pool, tmp_path):
    async with pool(name="mine:moody", processes=2, timeout_seconds=0.4) as scorer:
        assert await scores(scorer, *["hang"] * 5, "1") == ["the reward took more than 0.4 s"] * 5 + [1]
        assert [psutil.pid_exists(int(path.stem)) for path in tmp_path.glob("*.pid")] == [False] * 5


async def test_a_group_s_coroutines_overlap_and_a_late_one_costs_only_its_sample(pool):
    late = "the reward took more than 0.4 s"
    async with pool(name="mine:later", timeout_seconds=0.4) as scorer:
        assert await scores(scorer, "meet", "meet", "wait", "meet") == [1, 1, late, 1]
        assert await scores(scorer, "block", "") == [late, 1]


async def test_groups_that_are_rescored_at_once_each_get_their_own_rewards(pool):
    async with pool(name="mine:moody", processes=2) as scorer:
        found = await asyncio.gather(*(scores(scorer, str(n), str(-n)) for n in range(50)))
    assert found == [[n, -n] for n in range(50)]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"name": "maths"}, "reward.name: maths cannot be used: it must be math, last_number, exact"),
        ({"name": "theirs:f"}, "No module named 'theirs'"),
        ({"name": "mine.py"}, "name the function too"),
        ({"name": "mine:misnamed"}, "its parameter completion is not one of response"),
        ({"parts": [{"name": "math"}, {"name": "mine:absent"}]}, "reward.parts: mine:absent cannot be used"),
        ({"parts": '[{name = "exact", options = {case = 1}}]'}, "no parameter for the option case"),
        ({"parts": "math"}, "reward.parts must be TOML"),
        ({"parts": [{"name": "math", "wieght": 1}]}, "unknown field wieght"),
        ({"parts": [{"name": "math"}], "name": "f1"}, "cannot both be set"),
        ({"name": "remote"}, "needs config key reward.url"),
        ({"name": "http://me:secret@127.0.0.1/"}, "with no password"),
        ({"overlong_buffer": 1000}, "cannot be more than rollout.max_new_tokens"),
    ],
)
async def test_a_reward_that_cannot_be_used_names_the_cause(pool, reward, message):
    with pytest.raises(InputError, match=re.escape(message)):
        async with pool(**reward):
            pass


@pytest.mark.slow
@pytest.mark.skipif(not PEERS.is_dir(), reason="install tests/support/peers.txt, and name its folder in REWARD_PEERS")
async def test_the_rewards_of_trl_and_verl_run_unchanged(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PEERS)])))
    trl, verl = "trl.rewards:", "verl.utils.reward_score"
    cases = [  # the reward, its options, and what it gives for a right and a wrong answer
        (f"{trl}accuracy_reward", {}, 1, 0),
        (f"{trl}reasoning_accuracy_reward", {}, 1, 0),
        (f"{trl}think_format_reward", {}, 1, 0),
        (f"{trl}get_cosine_scaled_reward", {"max_len": 2}, 0.75, -0.75),
        (f"{trl}get_repetition_penalty_reward", {"ngram_size": 1}, 0, 0),
        (f"{trl}get_soft_overlong_punishment", {"max_completion_len": 2, "soft_punish_cache": 2}, -0.5, -0.5),
        (f"{verl}:default_compute_score", {}, 1, 0),
        (f"{verl}.gsm8k:compute_score", {"format_score": 0.1}, 1, 0.1),
        (f"{verl}.math_reward:compute_score", {}, 1, 0),
        (f"{verl}.math_dapo:compute_score", {}, 1, -1),
        (f"{verl}.math_verify:compute_score", {"timeout": 300}, 1, 0),  # it imports verl again
        (f"{verl}.math_batch:compute_score_batched", {}, 1, 0),
    ]
    texts = ["<think>6 * 3</think>\n#### 18\nAnswer: \\boxed{18}", "#### 17\nAnswer: \\boxed{17}"]
    async with pool_of(
        parts=[{"name": name, "options": options} for name, options, *_ in cases], timeout_seconds=300
    ) as scorer:
        right, wrong = await details(scorer, *texts, label="18", data_source="openai/gsm8k")
    assert right["rewards"] == pytest.approx({name: reward for name, _, reward, _ in cases})
    assert wrong["rewards"] == pytest.approx({name: reward for name, _, _, reward in cases})
    assert right["extras"][f"{verl}.math_dapo:compute_score"] == {"acc": True, "pred": "18"}

import asyncio
import json

import pytest

from rollbook.infra.store import names
from rollbook.schemas.episodes import summary_of
from rollbook.schemas.errors import InputError
from tests.support.episodes import Rig, call, contents, stages, tokenizer_for
from tests.support.queues import fates, until

TOOLS = '''
import asyncio, os, pathlib, random, sqlite3, time

def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        file.write(".")
    return a + b

async def wait() -> str:
    """Never ends."""
    await asyncio.Future()

running = []
async def crowd() -> int:
    """How many are here."""
    running.append(1)
    await asyncio.sleep(0.02)
    count = len(running)
    running.pop()
    return count

class Counter:
    def reset(self, start, **row):
        self.total, self._db = start, sqlite3.connect(":memory:")
        self.login = os.environ.get("GAME_API_KEY")
        return f" It is {start}."

    def step(self, by: int) -> int:
        """Count.

        Args:
            by: How far.
        """
        self._db.execute("select 1")
        time.sleep(by < 0)
        self.total += by
        return self.total

    def get_reward(self):
        return self.total / 10

class Dice(Counter):
    def reset(self, **row):
        return super().reset(random.getrandbits(60))

made = []
class Stuck(Counter):
    async def __aenter__(self):
        made.append(self)
    async def __aexit__(self, *failure):
        if self is made[0]:
            await asyncio.Future()

class Leaky(Stuck):
    async def __aexit__(self, *failure):
        if self is made[0]:
            raise OSError("no \\udc80")

async def cancelled() -> str:
    """Waits for what was cancelled."""
    (inner := asyncio.Future()).cancel()
    await inner

def exhausted() -> str:
    """Has no more."""
    return next(iter(()))

def by_state(completions, environments, **row):
    return [it.total + len(turns) / 100 for it, turns in zip(environments, completions)]
'''
ADDING = [call("add", a=1, b=2), call("add", a=3, b=2), "It is 5."]
COUNTING = [call("step", by=1), call("step", by=2), "Done."]


@pytest.fixture(autouse=True)
def tools(rig):
    rig.write("tools.py", TOOLS)


async def test_the_model_calls_tools_until_it_answers_and_only_its_own_tokens_are_trained(rig):
    rig.engine.script = ADDING
    group = await rig.run({"rollout.samples": 2}, tools="tools.py:add")
    for sample in group.samples:
        assert (sample.reward, sample.text, sample.finish_reason) == (1, "It is 5.", "stop")
        assert contents(sample, "tool") == ["3", "5"]
        assert rig.trained(sample) == "".join(f"{text}<|im_end|>" for text in ADDING)
        assert stages(sample) == {"turns": "done", "reward": "done"}
        last = rig.engine.requests[-1].prompt
        assert [*group.prompt_of(sample), *sample.tokens][: len(last)] == last
    assert len({request.draws[0].seed for request in rig.engine.requests}) == 6
    await until(lambda: not names(rig.store, "partials"))


async def test_a_tool_that_raises_hangs_or_does_not_exist_is_a_message_to_the_model(rig):
    rig.engine.script = [call("add", a=1) + call("wait") + call("rm") + call("add", a="x" * 90, b="y"), "5"]
    settings = {"rollout.max_new_tokens": 500}
    [sample] = (await rig.run(settings, tools="tools.py:add,tools.py:wait", tool_seconds=1, tool_characters=80)).samples
    raised, hung, unknown, long = contents(sample, "tool")
    assert raised == "Error: TypeError: add() missing 1 required positional argument: 'b'"
    assert (hung, unknown) == ("Error: it took more than 1 s", "Error: there is no tool rm; there is add, wait")
    assert (long, sample.reward) == (f"{'x' * 40}\n[11 characters left out]\n{'x' * 39}y", 1)


@pytest.mark.parametrize("limit", [{"max_turns": 3}, {"max_tokens": 1200}])
async def test_an_episode_that_runs_out_of_turns_or_tokens_is_scored_as_it_stands(rig, limit):
    rig.engine.script = ADDING[:1]
    group = await rig.run(tools="tools.py:add", **limit)
    [sample] = group.samples
    assert (sample.finish_reason, sample.reward) == ("length", 0)
    assert len(rig.engine.requests) == limit.get("max_turns", summary_of(sample.episode).turns) > 1
    assert len(group.prompt_of(sample)) + len(sample.tokens) <= limit.get("max_tokens", 10_000)


async def test_a_worker_killed_after_turn_two_costs_no_turn_and_no_tool_call(rig):
    rig.engine.script, hung = ADDING, rig.hang_at(2, 0)
    async with rig.coordinator():
        async with rig.worker(tools="tools.py:add"):
            await hung.wait()
        rig.engine.hook, rig.engine.version, rig.engine.requests = None, 1, []
        async with rig.worker(tools="tools.py:add"):
            [sample] = (await rig.groups())[0].samples
    assert (len(rig.engine.requests), (rig.folder / "calls").read_text()) == (1, "..")
    assert rig.engine.tokens_made == sample.loss_mask().sum()
    assert ([span.version for span in sample.versions], summary_of(sample.episode).restarts) == ([0, 1], [])


async def test_a_finished_episode_is_not_run_again_and_a_turn_goes_on_from_its_saved_tokens(rig):
    rig.engine.script, hung, asked = COUNTING, asyncio.Event(), rig.engine.requests

    async def hook(turn, at):
        if (len(asked), at) == (5, 9):
            hung.set()
            await asyncio.Future()

    rig.engine.hook, settings = hook, {"rollout.samples": 2, "rollout.save_seconds": 0.01}
    async with rig.coordinator(start=0) as queue:
        async with rig.worker(settings, environment="tools.py:Counter", concurrency=1):
            await hung.wait()
            await until(lambda: queue._state.ledger.tasks["s:0"].partial[-1].tokens == 9)
        async with rig.worker(settings, environment="tools.py:Counter"):
            [group] = await rig.groups()
    assert [len(request.draws[0].tokens) for request in asked[5:]] == [9, 0]
    assert rig.engine.tokens_made == sum(sample.loss_mask().sum() for sample in group.samples)


@pytest.mark.parametrize(("kind", "asked", "restarts"), [("Counter", 1, 0), ("Dice", 3, 1)])
async def test_an_environment_is_restored_by_its_calls_or_else_its_restart_is_recorded(rig, kind, asked, restarts):
    rig.engine.script, hung = COUNTING, rig.hang_at(2, 0)
    async with rig.coordinator(start=4):
        async with rig.worker(environment=f"tools.py:{kind}"):
            await hung.wait()
        rig.engine.hook, rig.engine.requests = None, []
        async with rig.worker(environment=f"tools.py:{kind}"):
            [sample] = (await rig.groups())[0].samples
    start = int(contents(sample, "user")[0].removeprefix("Go. It is ").removesuffix("."))
    assert contents(sample, "tool") == [str(start + 1), str(start + 3)]
    assert (len(rig.engine.requests), len(summary_of(sample.episode).restarts)) == (asked, restarts)


@pytest.mark.parametrize(("reward", "expected"), [("none", 0.7), ("tools.py:by_state", 7.75)])
async def test_an_environment_s_reward_is_added_to_those_that_see_its_state(rig, reward, expected, monkeypatch):
    monkeypatch.setenv("GAME_API_KEY", "hunter22")
    rig.engine.script, settings = COUNTING, {"reward.name": reward, "reward.conversational": True}
    [sample] = (await rig.run(settings, {"start": 4}, environment="tools.py:Counter")).samples
    assert sample.reward == pytest.approx(expected)
    assert json.loads(sample.details)["rewards"]["episode"] == 0.7
    assert summary_of(sample.episode).state == {"login": "$GAME_API_KEY", "total": 7}


@pytest.mark.parametrize(
    ("limit", "cause", "status"),
    [({"tool_seconds": 0.5}, "step took more than 0.5 s", "failed"), ({"seconds": 0.5}, "agent.seconds", "timeout")],
)
async def test_an_episode_that_fails_keeps_its_tokens_and_the_others_are_scored(rig, limit, cause, status):
    rig.engine.script = lambda prompt: call("step", by=-1) if len(rig.engine.requests) == 1 else "5"
    group = await rig.run({"rollout.samples": 2}, {"start": 0}, environment="tools.py:Counter", concurrency=1, **limit)
    failed, scored = group.samples
    assert (failed.reward, stages(failed), scored.reward) == (None, {"setup": "done", "turns": status}, 1)
    assert cause in failed.error
    assert "step" in rig.trained(failed)


@pytest.mark.parametrize(("kind", "cause"), [("Stuck", "agent.seconds"), ("Leaky", "cleaning up raised OSError: no ?")])
async def test_an_environment_that_cannot_clean_up_fails_only_its_episode(rig, kind, cause):
    rig.engine.script, limits = ["5"], {"seconds": 1, "tool_seconds": 0.1}
    failed, scored = (
        await rig.run({"rollout.samples": 2}, {"start": 0}, environment=f"tools.py:{kind}", concurrency=1, **limits)
    ).samples
    assert (cause in failed.error, scored.reward) == (True, 1)


async def test_exceptions_that_steer_python_are_messages_like_any_other(rig):
    rig.engine.script = [call("cancelled") + call("exhausted"), "5"]
    [sample] = (await rig.run(tools="tools.py:cancelled,tools.py:exhausted")).samples
    assert contents(sample, "tool") == ["Error: CancelledError", "Error: RuntimeError: StopIteration()"]


async def test_a_task_whose_episodes_all_fail_dies_with_the_cause(rig):
    async with rig.coordinator() as queue, rig.worker(environment="tools.py:Counter"):
        await until(lambda: queue._state.ledger.last_dead)
        assert "its setup stage failed: TypeError" in (await queue.status()).last_dead.reason


async def test_an_outage_of_the_engine_fails_no_episode(rig):
    async def hook(turn, at):
        failures.append(turn)
        return "fail" if turn != 0 and failures.count(None) < 3 and 1 in failures else None

    rig.engine.script, rig.engine.hook, failures = ADDING, hook, []
    async with rig.coordinator() as queue, rig.worker(tools="tools.py:add"):
        [sample] = (await rig.groups())[0].samples
        assert (await fates(queue), queue._state.ledger.last_error) == ({"ready": 1}, None)
    assert (sample.reward, rig.engine.tokens_made, failures.count(None)) == (1, sample.loss_mask().sum(), 3)


async def test_one_limit_bounds_the_episodes_of_all_groups(rig):
    rig.engine.script = [call("crowd"), "5"]
    async with rig.coordinator(4), rig.worker({"rollout.samples": 3}, tools="tools.py:crowd", concurrency=2):
        groups = await rig.groups(4)
    assert max(int(contents(sample, "tool")[0]) for group in groups for sample in group.samples) <= 2


async def test_the_python_tool_runs_in_a_sandbox_that_cannot_see_the_run(rig):
    rig.engine.script = [call("python", code=f"import os; print(2 + 3, os.path.exists('{rig.store.root}'))"), "5"]
    assert contents((await rig.run({"rollout.max_new_tokens": 500}, tools="python")).samples[0], "tool") == ["5 False"]


@pytest.mark.parametrize(
    ("template", "agent", "cause"),
    [
        ("smollm2", {"tools": "tools.py:add"}, "does not print tools; give one that does with prompts.chat_template"),
        ("glm4moe", {"tools": "tools.py:add"}, "describe it with prompts.response_template"),
        ("qwen3", {"tools": "tools.py:by_state"}, "needs type hints, and a docstring"),
        ("qwen3", {"tools": "tools.py:missing"}, "agent.tools: tools.py:missing cannot be loaded"),
        ("qwen3", {"environment": "pathlib:Path"}, "Path has no method reset"),
        ("qwen3", {"rollout": "tools.py:add"}, "must be like `async def rollout"),
        ("qwen3", {"rollout": "a:b", "command": "c"}, "agent.command cannot be set together with agent.rollout"),
    ],
)
async def test_what_cannot_work_is_refused_before_the_run(rig, template, agent, cause):
    with pytest.raises(InputError, match=cause):
        await Rig(rig.store, rig.folder, tokenizer_for(template)).run(**agent)

"""A worker with real rewards, hooks and filters."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rewards.selection import FilterError, selector
from rollbook.schemas.config.rollout import SelectionConfig
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.records import Cursor
from tests.support.queues import fates, group, prompts, sample, until
from tests.support.rewards import Service, reward_config
from tests.support.workers import Rig

USER_CODE = """
import json, types, urllib.request

def by_label(args, sample):
    return eval(sample.label)[sample.index]

def asks(response, metadata):
    body = json.dumps({"response": response}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(opener.open(metadata["url"], body))

def shape(reward, tokens):
    return {1: None, 2: reward / 2, 3: "three tokens", 4: [], 5: True}[len(tokens)]

def in_place(args, samples):
    samples[0].remove_sample = True
    samples[1].reward += 1

def too_easy(rewards):
    return "too easy" if min(rewards) > 0 else 1 / sum(rewards) > 0

def verdict(args, samples, **kwargs):
    return types.SimpleNamespace(keep=samples[0].get_reward_value(args) < 5, reason="too high")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    return str(tmp_path)


@pytest.fixture
def rigged(store, folder):
    @asynccontextmanager
    async def rigged(reward, **selection):
        rig, config = Rig(store), reward_config(folder=folder, **reward)
        async with (
            reward_pool(config) as rig.scorer,
            selector(SelectionConfig(folder=folder, **selection), config) as rig.selector,
        ):
            yield rig

    return rigged


def labelled(*rewards, **fields):
    return [replace(prompts(1)[0], label=json.dumps(it), **fields) for it in rewards]


async def select(chooser, *samples):
    return await chooser.select(group(samples=list(samples)), lambda outage: None)


async def test_a_hook_may_keep_reshape_or_drop_a_sample_and_its_failure_is_that_sample_s(folder):
    async with selector(SelectionConfig(("mine:shape",), folder=folder), reward_config()) as chooser:
        chosen, filtered = await select(chooser, *(sample(n, [5] * (n + 1)) for n in range(5)))
    assert ([it.reward for it in chosen.samples], filtered) == ([1, 0.5, 1, None, 1], None)
    assert [int(it.loss_mask().sum()) for it in chosen.samples] == [1, 2, 0, 4, 5]
    assert [json.loads(it.details) for it in chosen.samples[1:3]] == [
        {"reward_before": {"mine:shape": 1}},
        {"dropped": {"mine:shape": "three tokens"}},
    ]
    assert chosen.samples[3].error == "the hook mine:shape returned [], not true, false or a reason"


async def test_slime_s_hooks_change_samples_in_place_and_a_group_with_none_left_is_filtered(folder):
    async with selector(SelectionConfig(("truncated", "mine:in_place"), folder=folder), reward_config()) as chooser:
        chosen, filtered = await select(chooser, sample(0), sample(1))
        assert [(it.reward, it.loss_mask().any()) for it in chosen.samples] == [(1, False), (2, True)]
        assert filtered is None
        _, filtered = await select(chooser, *(sample(n, finish_reason="length") for n in range(2)))
        assert filtered == "truncated: every sample was dropped: it reached the token limit"


async def test_the_first_filter_to_object_gives_the_reason_and_a_failing_one_is_no_verdict(folder):
    config = SelectionConfig(filters=("mine:verdict", "mine:too_easy"), folder=folder)
    async with selector(config, reward_config()) as chooser:
        reasons = [
            (await select(chooser, sample(0, reward=a), sample(1, reward=b)))[1] for a, b in ((9, 9), (1, 1), (0, 1))
        ]
        assert reasons == ["mine:verdict: too high", "mine:too_easy: too easy", None]
        with pytest.raises(FilterError, match="the filter mine:too_easy raised ZeroDivisionError"):
            await select(chooser, sample(reward=0))


async def test_an_unknown_filter_names_its_key():
    with pytest.raises(InputError, match=r"selection\.filters: equal cannot be used: it must be equal_rewards"):
        async with selector(SelectionConfig(("truncated",), ("equal",)), reward_config()):
            pass


async def test_groups_with_equal_rewards_give_up_their_places_in_the_batch(rigged):
    async with (
        rigged({"name": "mine:by_label"}, filters=("equal_rewards",)) as rig,
        rig.coordinator(0, groups=2, max_staleness=0) as queue,
        rig.worker(),
    ):
        await queue.submit("s", 0, labelled("[1, 1]", "[0, 1]", "[0, 'bad']", "[0, 0]", "[1, 0]", "[1, 0]"))
        batch = await queue.batch("t", Cursor(), 20)
        assert [it.task for it in batch.groups] == ["s:1", "s:4"]
        assert await fates(queue) == {"filtered": 3, "trained": 2, "pending": 1}


async def test_a_sample_whose_reward_fails_is_stored_with_its_tokens_and_its_error(rigged):
    async with rigged({"name": "mine:by_label"}) as rig, rig.coordinator(0) as queue, rig.worker():
        await queue.submit("s", 0, labelled("[1, float('nan')]"))
        await until(lambda: "returned nan" in (rig.reporter.report.error or ""))
        [stored] = await rig.groups()
    assert [(it.reward, it.error, len(it.tokens)) for it in stored.samples] == [
        (1, None, 5),
        (None, "the reward returned nan, not a finite number", 5),
    ]
    assert json.loads(stored.samples[0].details) == {"rewards": {"mine:by_label": 1}}
    assert stored.generate_seconds > 0 and stored.reward_seconds > 0


async def test_an_evaluation_task_is_scored_with_no_penalty_hook_or_filter(rigged, monkeypatch):
    reward, sent = {"name": "mine:by_label", "overlong_buffer": 2}, {}

    async def complete(results):
        sent.update({it.group.task: (it.rewards, it.filtered is not None) for it in results})
        return [None] * len(results)

    def measure_the_second(lease):
        return replace(lease, prompt=replace(lease.prompt, evaluation="set")) if lease.claim.task == "s:1" else lease

    async with rigged(reward, hooks=("truncated",), filters=("equal_rewards",)) as rig, rig.coordinator(0) as queue:
        lease = queue.lease

        async def marked(*arguments):
            return list(map(measure_the_second, await lease(*arguments)))

        monkeypatch.setattr(queue, "lease", marked)
        monkeypatch.setattr(queue, "complete", complete)
        await queue.submit("s", 0, labelled("[1, 1]", "[1, 1]"))
        async with rig.worker():
            await until(lambda: len(sent) == 2)
    assert sent == {"s:0": ([0, 0], True), "s:1": ([1, 1], False)}


@pytest.mark.parametrize("name", ["remote", "mine:asks"])
async def test_a_reward_service_that_is_down_shows_in_the_report_and_costs_no_attempt(rigged, name):
    async with Service().up() as service:
        pass
    reward = {"name": name, "retries": 0, "url": service.url if name == "remote" else None}
    async with rigged(reward) as rig, rig.coordinator(0, max_attempts=1) as queue, rig.worker():
        await queue.submit("s", 0, prompts(4, metadata=json.dumps({"url": service.url})))
        await until(lambda: rig.reporter.report.doing == "waiting for the reward service")
        await queue.report(rig.reporter.report)
        status = await queue.status()
        assert (status.last_error.source, "refused" in status.last_error.text.lower()) == ("w", True)
        async with service.up():
            await rig.reaches(ready=4)
        await until(lambda: (rig.reporter.report.doing, rig.reporter.report.error) == ("generating", None))
        assert [it.error for stored in await rig.groups() for it in stored.samples] == [None] * 8
    assert rig.engine.tokens_made == 40


async def test_a_long_outage_ends_the_worker_with_its_tasks_pending_and_their_tokens_saved(rigged):
    async with Service().up() as service:
        pass
    async with rigged({"name": service.url, "outage_seconds": 0.2}) as rig, rig.coordinator(4, max_attempts=1) as queue:
        with pytest.raises(UnavailableError, match=r"the reward service has not worked for 0\.2 s.*cannot be reached"):
            async with rig.worker() as task:
                await asyncio.wait([task])
        assert await fates(queue) == {"pending": 4}
        async with service.up(), rig.worker():
            await rig.reaches(ready=4)
    assert rig.engine.tokens_made == 40

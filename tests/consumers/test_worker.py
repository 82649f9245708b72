"""A real worker and a real coordinator, with an engine whose faults the test decides."""

import asyncio
from collections import Counter

import pytest

from rollbook.infra.store import names
from rollbook.schemas.errors import UnavailableError
from rollbook.schemas.records import Cursor, Prompt, pack_tokens
from tests.support.fakes import FakeEngine
from tests.support.queues import fates, prompts, until
from tests.support.workers import Rig


@pytest.fixture
def rig(store):
    return Rig(store)


async def test_concurrency_is_bounded_and_groups_carry_their_prompts(rig):
    most = 0

    async def watch(*_):
        nonlocal most
        most = max(most, (await fates(rig.queue)).get("leased", 0))

    rig.engine.hook = watch
    async with rig.coordinator(10), rig.worker(concurrency=3):
        await rig.reaches(ready=10)
        groups = await rig.groups()
    assert most == 3
    assert {g.task: g.prompt_tokens.tolist() for g in groups} == {f"s:{n}": p.tokens for n, p in enumerate(prompts(10))}
    assert all(s.reward == s.tokens[0] % 2 and s.text == str(s.tokens.tolist()) for g in groups for s in g.samples)


async def test_slow_prompts_in_flight_at_three_kills_are_each_trained_once(rig):
    async def every_fifth_is_slow(request, index, at):
        await asyncio.sleep(0.02 if request.prompt[-1] % 5 == 0 else 0.001)

    rig.engine.hook = every_fifth_is_slow
    for ready in (8, 16, 24, 40):
        async with rig.coordinator(40, groups=4) as queue, rig.worker():
            await until(lambda ready=ready: queue._state.ledger.accepted >= ready)
            assert ready == 40 or (await fates(queue))["leased"]
    async with rig.coordinator(40, groups=4) as queue:
        trained, cursor = Counter(), Cursor()
        while batch := await queue.batch("t", cursor):
            trained.update(group.task for group in batch.groups)
            cursor = batch.cursor
    assert trained == Counter(f"s:{n}" for n in range(40))


async def test_groups_made_before_a_restart_are_trained_with_no_new_engine_call(rig):
    async with rig.coordinator(6, groups=2) as queue, rig.worker():
        await rig.reaches(ready=6)
        cursor = (await queue.batch("t", Cursor())).cursor
    rig.engine = FakeEngine()
    async with rig.coordinator(6, groups=2) as queue, rig.worker():
        await until(lambda: rig.reporter.report.doing == "generating")
        for _ in range(2):
            cursor = (await queue.batch("t", cursor)).cursor
        assert (await fates(queue), rig.engine.draws) == ({"trained": 6}, [])


async def test_an_interrupted_sample_asks_only_for_what_is_left(rig):
    options = {"samples": 1, "max_new_tokens": 50}
    async with rig.coordinator(1, max_attempts=1):
        await rig.interrupt_at(20, **options)
        await rig.interrupt_at(45, **options)
        async with rig.worker(**options):
            await rig.reaches(ready=1)
        [group] = await rig.groups()
    assert [draw.max_new_tokens for draw in rig.engine.draws] == [50, 30, 5]
    assert len(group.samples[0].tokens) == rig.engine.tokens_made == 50


async def test_a_sample_interrupted_at_exactly_its_limit_is_truncated_and_scored(rig):
    async def never_says_why(request, index, at):
        return "hush"

    rig.engine.hook = never_says_why
    async with rig.coordinator(1), rig.worker(samples=1, max_new_tokens=50):
        await rig.reaches(ready=1)
        [sample] = (await rig.groups())[0].samples
    assert (len(sample.tokens), sample.finish_reason, len(rig.engine.draws)) == (50, "length", 1)
    assert sample.reward == sample.tokens[0] % 2


async def test_each_token_keeps_its_version_across_an_interruption(rig):
    async with rig.coordinator(1):
        rig.engine.version = 1
        await rig.interrupt_at(4, samples=1, max_new_tokens=7)
        rig.engine.version = 2
        async with rig.worker(samples=1, max_new_tokens=7):
            await rig.reaches(ready=1)
        [sample] = (await rig.groups())[0].samples
    assert len(sample.tokens) == len(sample.logprobs) == sample.loss_mask().sum() == 7
    assert "".join(str(span.version) * span.length for span in sample.versions) == "1111222"


async def test_a_hard_kill_costs_only_the_tokens_since_the_last_save(rig):
    async with rig.coordinator(1, max_attempts=1) as queue:
        rig.hang_at(30)
        async with rig.worker(max_new_tokens=40, save_seconds=0.02):
            await until(lambda: (saved := queue._state.ledger.tasks["s:0"].partial) and saved[0].tokens == 60)
        rig.engine.hook = None
        async with rig.worker(max_new_tokens=40):
            await rig.reaches(ready=1)
    assert rig.engine.tokens_made == 80
    assert names(rig.store, "partials") == []


async def test_a_lost_partial_means_starting_again_and_no_more(rig):
    async with rig.coordinator(1):
        await rig.interrupt_at(3)
        rig.store.delete(*names(rig.store, "partials"))
        async with rig.worker():
            await rig.reaches(ready=1)
    assert [len(draw.tokens) for draw in rig.engine.draws] == [0] * 4


async def test_one_failed_sample_of_eight_makes_nine_generations(rig):
    async def sixth_fails_once(request, index, at):
        return "fail" if index == 5 and len(request.draws) == 8 else None

    rig.engine.hook = sixth_fails_once
    async with rig.coordinator(1), rig.worker(samples=8):
        await rig.reaches(ready=1)
    assert [draw.index for draw in rig.engine.draws] == [*range(8), 5]


async def test_a_request_that_is_never_answered_times_out_and_is_retried(rig):
    async def first_hangs(request, index, at):
        if len(rig.engine.draws) == 2:
            await asyncio.Future()

    rig.engine.hook = first_hangs
    async with rig.coordinator(1, lease_seconds=0.4, max_attempts=1), rig.worker(timeout_seconds=0.8):
        await rig.reaches(ready=1)
    assert len(rig.engine.draws) == 4


async def test_a_task_that_always_fails_dies_with_its_reason_and_holds_up_no_other(rig):
    async def second_fails(request, index, at):
        return "fail" if request.prompt == prompts(2)[1].tokens else None

    rig.engine.hook = second_fails
    async with rig.coordinator(3, max_attempts=2) as queue, rig.worker():
        await rig.reaches(ready=2, dead=1)
        assert "failed 3 times in a row: a made-up fault" in (await queue.status()).last_dead.reason
        await queue.submit("bad", 0, [Prompt(pack_tokens([9999]))])
        await rig.reaches(ready=2, dead=2)
        assert "outside the vocabulary" in (await queue.status()).last_dead.reason


async def answers_500(request, index, at):
    raise UnavailableError("the engine answered 500")


async def fails_from_the_second_token(rig):
    async def hook(request, index, at):
        if at == 2:
            rig.engine.hook = answers_500

    rig.engine.hook = hook


async def test_a_short_outage_shows_at_once_and_heals(rig):
    await fails_from_the_second_token(rig)
    async with rig.coordinator(4, max_attempts=1), rig.worker():
        await until(lambda: rig.reporter.report.error == "the engine answered 500")
        await rig.reaches(pending=4)
        rig.engine.hook = None
        await rig.reaches(ready=4)
        await until(lambda: rig.reporter.report.error is None)
    assert rig.engine.tokens_made == 40


async def test_a_long_outage_ends_the_worker_with_every_task_pending(rig):
    await fails_from_the_second_token(rig)
    async with rig.coordinator(4, max_attempts=1) as queue:
        with pytest.raises(UnavailableError, match=r"no engine has worked for 0.3 s: the engine answered 500"):
            async with rig.worker(outage_seconds=0.3) as task:
                await asyncio.wait([task])
        assert await fates(queue) == {"pending": 4}


async def test_a_group_with_no_reward_reaches_no_batch_and_its_tokens_are_kept(rig):
    rig.scorer.error = "the reward raised KeyError"
    async with rig.coordinator(1) as queue, rig.worker():
        await rig.reaches(dead=1)
        assert (await queue.status()).last_dead.reason == f"no sample has a reward: {rig.scorer.error}"
        assert await rig.groups() == []
        rig.scorer.error = None
        await queue.retry()
        await rig.reaches(ready=1)
    assert rig.engine.tokens_made == 10


async def test_seeds_differ_between_samples_and_epochs_and_repeat_on_a_rerun(store):
    async def seeds(workers):
        rig = Rig(store)
        async with (
            rig.coordinator(0) as queue,
            rig.worker("a", samples=8, concurrency=1),
            rig.worker(workers, samples=8),
        ):
            await queue.submit("s", 0, prompts(1) * 2)
            await rig.reaches(ready=2)
            return {(group.task, sample.index): sample.seed for group in await rig.groups() for sample in group.samples}

    first = await seeds("b")
    assert len(set(first.values())) == 16
    assert await seeds("c") == first

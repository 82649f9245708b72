"""Filtered groups are replaced, up to a budget."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from rollbook.display import status_text
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.state import MAX_REASONS
from rollbook.schemas.config.queue import SupervisorConfig
from rollbook.schemas.errors import RollbookError
from rollbook.schemas.records import Cursor, Policy, Report
from rollbook.watchdog import Watchdog
from tests.support.fakes import MemoryLog
from tests.support.queues import Clock, fates, lease, prompts, result, version

SAME = "all rewards are equal"


@asynccontextmanager
async def started(store, log=None, clock=None, **policy):
    policy = Policy(**{"groups": 2, "steps": 3, "max_staleness": 0, "max_filtered": 6} | policy)
    async with coordinate(log or MemoryLog(), store, policy, clock or Clock()) as queue:
        await queue.join_trainer("t")
        await queue.publish("t", version(0))
        yield queue


async def generate(queue, verdict):
    """Feed and work the queue until it admits nothing more, as a producer and a worker do."""
    while True:
        count = (await queue.source("s")).count
        await queue.submit("s", count, prompts(await queue.demand(), count))
        if not (leases := await lease(queue)):
            return
        numbers = [int(it.claim.task.partition(":")[2]) for it in leases]
        await queue.complete(
            [result(it, it.version, filtered=verdict(n)) for it, n in zip(leases, numbers, strict=True)]
        )


async def test_filtered_groups_are_replaced_and_each_batch_has_a_budget_of_its_own(store):
    async with started(store) as queue:
        cursor = Cursor()
        for step in (1, 2, 3):
            await generate(queue, lambda number: None if number % 3 == 2 else SAME)
            batch = await queue.batch("t", cursor)
            assert [group.task for group in batch.groups] == [f"s:{6 * step - 4}", f"s:{6 * step - 1}"]
            await queue.publish("t", version(step))
            cursor = batch.cursor
        assert await fates(queue) == {"trained": 6, "filtered": 12}


async def test_a_run_whose_every_group_is_filtered_stops_at_the_budget_and_may_be_resumed(store):
    log = MemoryLog()
    for total in (6, 12):
        async with started(store, log) as queue:
            watchdog = Watchdog(SupervisorConfig(), await queue.status())
            watchdog.check(await queue.status())
            await generate(queue, lambda number: SAME if number % 6 else "too long")
            status = await queue.status()
            assert (status.stage, status.fates["filtered"]) == ("selection", total)
            assert status.waiting_for.endswith(f"every group is filtered (6 of a budget of 6): {SAME}")
            with pytest.raises(RollbookError, match=rf"6 groups were filtered .* step 1 \(5: {SAME}; 1: too long\)"):
                watchdog.check(status)


async def test_a_crash_does_not_renew_a_budget_that_is_partly_used(store):
    log = MemoryLog()
    for filtered in (2, 4):
        async with started(store, log) as queue:
            await queue.submit("s", 0, prompts(9))
            await queue.complete([result(it, filtered=SAME) for it in await lease(queue)])
            assert (await queue.status()).selection.reasons == {SAME: filtered}


async def test_groups_still_out_may_fill_the_batch_after_the_budget_is_used(store):
    async with started(store, max_staleness=1, max_filtered=2) as queue:
        await queue.submit("s", 0, prompts(9))
        leases = await lease(queue)
        await queue.complete([result(it, filtered=SAME) for it in leases[:2]])
        assert (await lease(queue), (await queue.status()).selection.spent) == ([], False)
        await queue.complete([result(it) for it in leases[2:]])
        assert await queue.batch("t", Cursor())
        assert len(await lease(queue)) == 2


async def test_groups_filtered_ahead_of_a_slow_trainer_are_not_held_against_a_full_batch(store):
    async with started(store, steps=20, max_staleness=9) as queue:
        await generate(queue, lambda number: SAME if number % 2 else None)
        assert (await fates(queue))["ready"] == 20


async def test_status_tells_filtering_from_a_reward_service_that_is_down(store):
    clock = Clock()
    async with started(store, clock=clock) as queue:
        watchdog = Watchdog(SupervisorConfig(), await queue.status())
        await queue.submit("s", 0, prompts(9))
        await queue.complete([result(it, filtered=SAME) for it in await lease(queue)])
        assert "every group is filtered" in (await queue.status()).waiting_for
        leases, report = await lease(queue), Report("rollout-1", "host", 1, "scoring")
        for beat in range(12):
            clock.now += 5
            await queue.heartbeat([(it.claim, beat) for it in leases])
            await queue.report(replace(report, doing="waiting for the reward service", error="HTTP 503"))
            queue.expire()
            watchdog.check(status := await queue.status())
            assert (status.stage, status.waiting_for) == ("rollout", "the reward service, says rollout-1: HTTP 503")
        await queue.report(report)
        await queue.complete([result(it) for it in leases])
        assert (await queue.status()).waiting_for == "the trainer to take the batch of step 1"


async def test_reasons_that_all_differ_take_bounded_room(store):
    async with started(store, max_filtered=100) as queue:
        await generate(queue, lambda number: f"{number} " + "x" * 10_000)
        reasons = (await queue.status()).selection.reasons
        assert (len(reasons), sum(reasons.values())) == (MAX_REASONS + 1, 100)
        assert max(map(len, reasons)) < 1000


async def test_samples_whose_reward_was_an_error_are_counted_once(store):
    log = MemoryLog()
    async with started(store, log) as queue:
        await queue.submit("s", 0, prompts(2))
        results = [replace(result(it), rewards=[None, 0.0, None, 1.0]) for it in await lease(queue)]
        await queue.complete(results * 2)
    async with started(store, log) as queue:
        assert "4 samples, whose reward was an error" in status_text(await queue.status())

from collections import Counter

import pytest

from rollbook.pipeline.coordinator import coordinate
from rollbook.schemas.records import Cursor, Policy
from tests.support.fakes import MemoryLog
from tests.support.queues import fates, lease, prompts, result, version


async def simulate(queue, steps, duration):
    """In each tick, tasks whose time is up are completed and the trainer takes one step if it can."""
    await queue.join_trainer("t")
    await queue.publish("t", version(0))
    await queue.submit("s", 0, prompts(2000))
    cursor, running, trained, tick = Cursor(), [], [], 0
    while cursor.count < steps:
        running += [(tick + duration(it.claim.task), it) for it in await lease(queue)]
        tick += 1
        assert tick < 20 * steps
        await queue.complete([result(it, since=it.version) for due, it in running if due <= tick])
        running = [(due, it) for due, it in running if due > tick]
        if batch := await queue.batch("t", cursor):
            cursor = batch.cursor
            trained += [(group.task, batch.step - 1 - group.since) for group in batch.groups]
            await queue.publish("t", version(batch.step))
    return trained, tick


def is_slow(task):
    return int(task.partition(":")[2]) % 5 == 0


@pytest.mark.parametrize("staleness", [0, 1, 2, 5])
async def test_slow_prompts_keep_their_share_of_training_within_the_bound(store, staleness):
    async with coordinate(MemoryLog(), store, Policy(groups=4, steps=50, max_staleness=staleness)) as queue:
        trained, _ = await simulate(queue, 50, lambda task: 6 if is_slow(task) else 1)
        assert Counter(is_slow(task) for task, _ in trained) == {True: 40, False: 160}
        assert max(lag for _, lag in trained) == staleness
        assert await fates(queue) == {"trained": 200, "pending": 1800}


async def test_staleness_buys_speed(store):
    ticks = []
    for staleness in (0, 3):
        async with coordinate(MemoryLog(), store, Policy(groups=4, steps=20, max_staleness=staleness)) as queue:
            ticks.append((await simulate(queue, 20, lambda task: 4))[1])
    assert ticks[1] < ticks[0] / 3


async def test_dropping_stale_groups_is_opt_in_and_counted(store):
    async with coordinate(MemoryLog(), store, Policy(groups=4, steps=50, max_staleness=2, drop_stale=True)) as queue:
        trained, _ = await simulate(queue, 50, lambda task: 6 if is_slow(task) else 1)
        assert max(lag for _, lag in trained) <= 2
        assert (await fates(queue))["stale"] > 0
        assert sum((await fates(queue)).values()) == 2000


async def test_a_run_resumed_at_step_100_admits_twelve_groups_on_the_newest_weights(store):
    log = MemoryLog()
    async with coordinate(log, store, Policy(groups=4, steps=100, max_staleness=2)) as queue:
        await simulate(queue, 100, lambda task: 1)
    async with coordinate(log, store, Policy(groups=4, steps=200, max_staleness=2)) as queue:
        assert [it.version for it in await lease(queue)] == [100] * 12
        assert await lease(queue) == []


async def test_nothing_is_leased_before_the_first_weights(store):
    async with coordinate(MemoryLog(), store, Policy(max_staleness=2)) as queue:
        await queue.submit("s", 0, prompts(5))
        assert await lease(queue) == []

import asyncio
from collections import Counter

import pytest

from rollbook.pipeline.coordinator import coordinate
from rollbook.producers.intake import Intake
from rollbook.producers.producer import produce, submit
from rollbook.producers.sources import open_sources
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.records import Cursor, Policy
from tests.support.fakes import MemoryLog
from tests.support.models import make_tokenizer
from tests.support.queues import fates, lease, prompts, result, until
from tests.support.runs import manifest, running, write_jsonl


def producer(queue, path, epochs=None):
    described = manifest({"prompts.path": str(path), "prompts.epochs": epochs})
    config = described.config.prompts
    return running(produce(queue, open_sources(config), Intake(make_tokenizer(), described), config, 0))


async def train(queue, cursor, steps, origins):
    """Returns the cursor and the origins of each batch, up to the last step or until the prompts run out."""
    await queue.join_trainer("t")
    batches = []
    while cursor.count < steps and not await queue.starved():
        leases = await lease(queue, wait=0.01)
        origins |= {it.claim.task: it.prompt.origin for it in leases}
        await queue.complete([result(it) for it in leases])
        if batch := await queue.batch("t", cursor):
            cursor = batch.cursor
            batches.append([origins[group.task] for group in batch.groups])
    return cursor, batches


async def test_after_a_stop_at_the_epoch_s_end_the_odd_prompt_is_carried_over(store):
    path, log, origins = write_jsonl(store.root / "p", [f"row {n}" for n in range(9)]), MemoryLog(), {}
    async with coordinate(log, store, Policy(groups=4, steps=2)) as queue, producer(queue, path, epochs=2):
        cursor, before = await train(queue, Cursor(), 2, origins)
    async with coordinate(log, store, Policy(groups=4, steps=9)) as queue, producer(queue, path, epochs=2):
        cursor, after = await train(queue, cursor, 9, origins)
        assert await fates(queue) == {"trained": 16, "ready": 2}
    assert sorted([*before[0], *before[1], after[0][0]]) == [f"p:{n}" for n in range(1, 10)]
    assert Counter(origins.values()) == {f"p:{n}": 2 for n in range(1, 10)}


async def test_a_producer_restarted_again_and_again_gives_the_order_of_one_that_never_stopped(store):
    path, orders = write_jsonl(store.root / "p", [f"row {n}" for n in range(7)]), []
    for stops in ([12], [1, 2, 5, 7, 12]):
        log, cursor, origins = MemoryLog(), Cursor(), {}
        for steps in stops:
            async with coordinate(log, store, Policy(groups=2, steps=steps)) as queue, producer(queue, path):
                cursor, _ = await train(queue, cursor, steps, origins)
        orders.append(origins)
    assert orders[0] == orders[1]
    assert len(orders[0]) == 24


async def test_a_bad_row_is_dead_once_and_the_batches_stay_full(store):
    path = write_jsonl(store.root / "p", ["a", {"nothing": 1}, "b"])
    async with coordinate(MemoryLog(), store, Policy(groups=2, steps=4)) as queue, producer(queue, path):
        await train(queue, Cursor(), 4, {})
        assert await fates(queue) == {"trained": 8, "dead": 1}
        assert (await queue.status()).last_dead.reason.startswith("p:2: it has no field")


async def test_copies_of_a_prompt_with_a_repeating_index_are_each_a_task(store):
    rows = [{"prompt": f"q{n % 3}", "extra_info": {"index": n % 3}} for n in range(30)]
    path, origins = write_jsonl(store.root / "p", rows), {}
    async with coordinate(MemoryLog(), store, Policy(groups=5, steps=9)) as queue, producer(queue, path, epochs=1):
        await train(queue, Cursor(), 9, origins)
        assert await fates(queue) == {"trained": 30}
    assert sorted(origins.values()) == sorted(f"p:{n}" for n in range(1, 31))


async def test_the_producer_keeps_only_a_little_ahead(store):
    path = write_jsonl(store.root / "p", ["a"] * 5000)
    async with coordinate(MemoryLog(), store, Policy()) as queue, producer(queue, path):
        await until(lambda: fates(queue))
        await asyncio.sleep(0.1)
        assert await fates(queue) == {"pending": 256}


async def test_a_named_source_can_be_repeated_and_extended_but_not_changed(store):
    async with coordinate(MemoryLog(), store, Policy(max_pending=3)) as queue:
        assert await submit(queue, "s", prompts(2), 0) == await submit(queue, "s", prompts(2), 0) == ["s:0", "s:1"]
        await submit(queue, "s", prompts(3), 0)
        with pytest.raises(InputError, match="do not begin with them"):
            await submit(queue, "s", prompts(4, start=1), 0)
        with pytest.raises(UnavailableError, match="full after 3 of 4"):
            await submit(queue, "s", prompts(4), 0)
        assert await fates(queue) == {"pending": 3}

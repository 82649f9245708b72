"""The queue's contract, in process and over HTTP."""

import asyncio
from contextlib import AsyncExitStack, closing

import pytest
from msgspec.structs import replace

from rollbook.infra import rpc
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import names
from rollbook.pipeline import state
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.queue import Queue
from rollbook.schemas.errors import FencedError, InputError, UnavailableError
from rollbook.schemas.records import Cursor, Policy, Prompt, Source
from tests.support.fakes import MemoryLog
from tests.support.queues import Clock, fates, lease, prompts, result, version
from tests.support.runs import served


class Rig:
    def __init__(self, store, over_http):
        self.store, self.over_http, self.clock, self.stack = store, over_http, Clock(), AsyncExitStack()
        SqliteLog.create(store.root / "log")

    async def start(self, **policy):
        """Start a coordinator, in the place of any before it."""
        await self.stack.aclose()
        enter = self.stack.enter_async_context
        log = self.stack.enter_context(closing(SqliteLog(self.store.root / "log", write=True)))
        self.coordinator = await enter(coordinate(log, self.store, Policy(**policy), self.clock))
        if not self.over_http:
            return self.coordinator
        endpoint = await enter(served(Queue, self.coordinator))
        return await enter(rpc.connect(Queue, "the coordinator", lambda: endpoint, 0))

    def wait(self, seconds):
        self.clock.now += seconds
        self.coordinator.expire()


@pytest.fixture(params=["in process", "over HTTP"])
async def rig(request, store):
    rig = Rig(store, request.param == "over HTTP")
    yield rig
    await rig.stack.aclose()


async def test_a_repeated_or_overlapping_submit_adds_each_position_once(rig):
    queue = await rig.start()
    assert await queue.submit("s", 0, prompts(3), "at 3") == await queue.submit("s", 0, prompts(3), "at 3")
    await queue.submit("s", 2, prompts(3, 2), "at 5")
    with pytest.raises(InputError, match="cannot go on from 9"):
        await queue.submit("s", 9, prompts(1))
    queue = await rig.start()
    assert await queue.source("s") == Source(5, "at 5")
    assert [(it.claim.task, it.prompt) for it in await lease(queue)] == [
        (f"s:{n}", p) for n, p in enumerate(prompts(5))
    ]


async def test_equal_prompts_are_separate_tasks_and_a_refused_one_is_dead(rig):
    queue = await rig.start()
    await queue.submit("s", 0, [*prompts(1), *prompts(1), Prompt(b"", refused="f:3: too long")])
    assert await fates(queue) == {"pending": 2, "dead": 1}
    assert (await queue.status()).last_dead.reason == "f:3: too long"


async def test_a_full_queue_holds_the_producer_back_until_there_is_room(rig):
    queue = await rig.start(max_pending=2)
    await queue.submit("s", 0, prompts(2))
    assert (await queue.submit("s", 2, prompts(1))).count == 2
    held = asyncio.create_task(queue.submit("s", 2, prompts(1), "", 10))
    await lease(queue, 1)
    assert (await held).count == 3


async def test_begun_tasks_come_first_and_then_fresh_ones_by_priority(rig):
    queue = await rig.start()
    await queue.submit("low", 0, prompts(3))
    plain, begun = await lease(queue, 2)
    await queue.save([result(begun, folder="partials")])
    await queue.release([plain.claim, begun.claim], "stopped")
    await queue.submit("high", 0, prompts(1, priority=5))
    leases = await lease(queue)
    assert [it.claim.task for it in leases] == ["low:1", "low:0", "high:0", "low:2"]
    assert leases[0].partial == [result(begun, folder="partials").group]


async def test_a_repeated_lease_request_gets_the_same_leases_even_after_a_restart(rig):
    queue = await rig.start()
    await queue.submit("s", 0, prompts(5))
    first = await queue.lease("w/1", "one", 2)
    queue = await rig.start()
    assert await queue.lease("w/1", "one", 2) == first
    assert await fates(queue) == {"pending": 3, "leased": 2}


async def test_an_expired_lease_is_fenced(rig):
    queue = await rig.start(lease_seconds=30)
    await queue.submit("s", 0, prompts(2))
    kept, lost = await lease(queue)
    rig.wait(20)
    assert await queue.heartbeat([(kept.claim, 1)]) == []
    rig.wait(20)
    [again] = await lease(queue, worker="other/1")
    assert await queue.heartbeat([(kept.claim, 2), (lost.claim, 2)]) == [lost.claim]
    await queue.save([result(lost, folder="partials")])
    await queue.release([lost.claim], "late")
    receipts = await queue.complete([result(lost), result(again), result(lost), result(kept)])
    assert [receipt and receipt.sequence for receipt in receipts] == [None, 0, None, 1]


async def test_heartbeats_without_progress_do_not_keep_a_lease(rig):
    queue = await rig.start(lease_seconds=30, progress_seconds=100, max_attempts=1)
    await queue.submit("s", 0, prompts(2))
    moving, stuck = await lease(queue)
    for beat in range(6):
        await queue.heartbeat([(moving.claim, beat), (stuck.claim, 7)])
        rig.wait(20)
    assert await fates(queue) == {"leased": 1, "dead": 1}
    assert "no progress for 100 s" in (await queue.status()).last_dead.reason


async def test_a_repeated_complete_returns_the_first_receipt_however_old(rig, monkeypatch):
    monkeypatch.setattr(state, "RECENT_RECEIPTS", 2)
    queue = await rig.start()
    await queue.submit("s", 0, prompts(6))
    results = [result(it) for it in await lease(queue)]
    receipts = await queue.complete(results)
    await queue.join_trainer("t")
    await queue.batch("t", Cursor())
    queue = await rig.start()
    assert await queue.complete(results) == receipts
    assert [receipt.sequence for receipt in receipts] == list(range(6))
    assert await fates(queue) == {"ready": 5, "trained": 1}


async def test_only_failures_spend_attempts_and_dead_tasks_can_be_retried(rig):
    queue = await rig.start(max_attempts=2)
    await queue.submit("s", 0, prompts(1))
    for failed in (False, False, True, False, True):
        [held] = await lease(queue)
        await queue.release([held.claim], "it broke", failed)
    assert (await fates(queue), await lease(queue)) == ({"dead": 1}, [])
    assert (await queue.status()).last_dead.reason == "it broke"
    assert (await queue.retry(["s:9"]), await queue.retry(), await queue.retry()) == ([], ["s:0"], [])
    await queue.release([(await lease(queue))[0].claim], "again", True)
    assert await fates(queue) == {"pending": 1}


async def test_coordinator_restarts_spend_no_attempts(rig):
    queue = await rig.start(max_attempts=1)
    await queue.submit("s", 0, prompts(1))
    for _ in range(3):
        assert await lease(queue)
        queue = await rig.start(max_attempts=1)
        rig.wait(60)
    assert await fates(queue) == {"pending": 1}


async def test_a_restarted_worker_frees_its_tasks_at_once(rig):
    queue = await rig.start()
    await queue.submit("s", 0, prompts(2))
    await lease(queue, 1, "a/old")
    await lease(queue, 1, "b/old")
    await queue.join_worker("a/new")
    assert [it.claim.task for it in await lease(queue)] == ["s:0"]


async def test_a_late_shorter_partial_does_not_replace_a_longer_one(rig):
    queue = await rig.start()
    await queue.submit("s", 0, prompts(1))
    [held] = await lease(queue)
    saves = [result(held, tokens=tokens, folder="partials") for tokens in (3, 9, 3)]
    for save in saves:
        rig.store.put(save.group.pack, [b""])
    await queue.save(saves[:2])
    await queue.save(saves[2:])
    await queue.release([held.claim], "stopped")
    queue = await rig.start()
    assert (await lease(queue))[0].partial[0].tokens == 9
    assert names(rig.store, "partials") == [saves[1].group.pack]


async def test_a_partial_grows_by_parts_which_only_a_new_holder_may_cut(rig):
    async def save(held, *parts):
        saves = [replace(result(held, tokens=1, folder="partials"), part=part) for part in parts]
        saves = [replace(it, group=replace(it.group, pack=f"partials/{it.lease}-{it.part}")) for it in saves]
        for it in saves:
            rig.store.put(it.group.pack, [b""])
        await queue.save(saves)
        await queue.release([held.claim], "stopped")

    queue = await rig.start()
    await queue.submit("s", 0, prompts(1))
    await save(*await lease(queue), 0, 1, 2, 0, 2, 7)
    queue = await rig.start()
    [held] = await lease(queue)
    assert [part.pack for part in held.partial] == ["partials/1-0", "partials/1-1", "partials/1-2"]
    await save(held, 1)
    queue = await rig.start()
    assert [part.pack for part in (await lease(queue))[0].partial] == ["partials/1-0", "partials/2-1"]
    assert not {"partials/1-1", "partials/1-2"} & set(names(rig.store, "partials"))


async def test_named_cursors_are_independent_and_durable(rig):
    queue = await rig.start()
    await queue.submit("s", 0, prompts(5))
    await queue.complete([result(it) for it in await lease(queue)])
    for name, limit in (("a", 2), ("b", 4)):
        await queue.save_cursor(name, (await queue.read(await queue.cursor(name), limit)).cursor)
    await queue.save_cursor("b", Cursor())
    queue = await rig.start()
    pages = {name: await queue.read(await queue.cursor(name), 10) for name in "abc"}
    assert {name: [g.task[-1] for g in page.groups] for name, page in pages.items()} == {
        "a": list("234"),
        "b": list("4"),
        "c": list("01234"),
    }


async def test_of_thirty_ready_groups_a_batch_of_four_leaves_twenty_six(rig):
    queue = await rig.start(groups=4)
    await queue.submit("s", 0, prompts(30))
    await queue.complete([result(it) for it in await lease(queue)])
    await queue.join_trainer("t")
    assert await queue.batch("t", Cursor()) is not None
    assert len((await queue.batch("t", Cursor())).groups) == 4
    assert await fates(queue) == {"ready": 26, "trained": 4}


async def test_a_new_trainer_gets_the_recorded_batches_and_fences_the_old(rig):
    queue = await rig.start(groups=2)
    await queue.submit("s", 0, prompts(6))
    await queue.complete([result(it) for it in await lease(queue)])
    await queue.join_trainer("old")
    first = await queue.batch("old", Cursor())
    second = await queue.batch("old", first.cursor)
    queue = await rig.start(groups=2)
    await queue.join_trainer("new")
    assert (await queue.batch("new", first.cursor)).groups == second.groups
    for call in (queue.batch("old", second.cursor), queue.publish("old", version(0))):
        with pytest.raises(FencedError):
            await call


async def test_a_version_never_changes(rig):
    queue = await rig.start()
    await queue.join_trainer("t")
    await queue.publish("t", version(0))
    await queue.publish("t", version(0))
    for wrong in (type(version(0))(0, 0, "other", 1, version(0).anchor, None), version(2, 0), version(1, step=1)):
        with pytest.raises(InputError):
            await queue.publish("t", wrong)
    assert await queue.versions() == [version(0)]


async def test_status_says_what_the_run_is_waiting_for(rig):
    queue = await rig.start(max_staleness=0, steps=1)
    await queue.join_trainer("t")
    seen = [(await queue.status()).waiting_for]

    async def note(call):
        found = await call
        seen.append((await queue.status()).waiting_for)
        return found

    await note(queue.publish("t", version(0)))
    await note(queue.submit("s", 0, prompts(1)))
    [held] = await note(lease(queue))
    await note(queue.complete([result(held)]))
    await note(queue.batch("t", Cursor()))
    await note(queue.publish("t", version(1)))
    starts = ["the trainer to publish", "prompts", "a rollout worker", "rollouts", "the trainer to take"]
    starts += ["the trainer to finish step 1", "nothing"]
    assert [text[: len(start)] for text, start in zip(seen, starts, strict=True)] == starts


@pytest.mark.parametrize("call", ["publish", "batch", "submit", "save_cursor"])
async def test_a_replaced_coordinator_refuses_nothing_on_the_strength_of_its_old_state(store, call):
    log = MemoryLog()
    arguments = {
        "publish": ("t", version(0)),
        "batch": ("t", Cursor()),
        "submit": ("s", 1, prompts(1)),
        "save_cursor": ("reader", Cursor(1)),
    }[call]
    async with coordinate(log, store, Policy()) as old, coordinate(log, store, Policy()) as new:
        await new.join_trainer("t")
        await new.submit("s", 0, prompts(1))
        await new.complete([result(*await lease(new))])
        with pytest.raises(UnavailableError, match="taken over"):
            await getattr(old, call)(*arguments)
        await getattr(new, call)(*arguments)

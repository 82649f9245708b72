import asyncio
import secrets
import threading

import pytest

from rollbook.infra.store import names
from rollbook.pipeline import committer, journal, snapshots
from rollbook.pipeline.coordinator import coordinate
from rollbook.schemas.errors import DamagedError, FencedError, UnavailableError
from rollbook.schemas.events import TrainerJoined
from rollbook.schemas.records import Policy
from tests.support.fakes import MemoryLog
from tests.support.queues import fates, lease, prompts, result


def writer(log):
    return journal.Writer(log, journal.START, lambda entry: None)


def test_a_replaced_writer_is_fenced_and_its_record_does_not_count():
    log = MemoryLog()
    first = writer(log)
    first.commit([TrainerJoined("a")])
    second = writer(log)
    with pytest.raises(FencedError):
        first.commit([TrainerJoined("zombie")])
    second.commit([TrainerJoined("b")])
    assert list(journal.events(log)) == [TrainerJoined("a"), TrainerJoined("b")]


def test_a_record_stored_twice_counts_once():
    log = MemoryLog()
    only = writer(log)
    only.commit([TrainerJoined("a")])
    log.append(log.records[-1])
    only.commit([TrainerJoined("b")])
    assert list(journal.events(log)) == [TrainerJoined("a"), TrainerJoined("b")]


def test_a_changed_or_lost_record_is_found_and_the_journal_is_left_alone():
    log = MemoryLog()
    only = writer(log)
    for name in "abc":
        only.commit([TrainerJoined(name)])
    for records, message in [
        ([*log.records[:2], log.records[2][:-1] + b"!", log.records[3]], "does not match its hash"),
        ([*log.records[:2], log.records[3]], "lacks a record"),
    ]:
        with pytest.raises(DamagedError, match=message):
            writer(damaged := MemoryLog(records))
        assert damaged.records == records


def test_a_commit_of_several_records_counts_whole_or_not_at_all():
    log, large = MemoryLog(), [TrainerJoined(secrets.token_hex(2_500_000))]
    writer(log).commit(large)
    assert (len(log.records), list(journal.events(log))) == (4, large)
    log.records.insert(3, log.records[1])
    assert list(journal.events(log)) == large
    log.records.pop()
    writer(log).commit([TrainerJoined("next")])
    assert list(journal.events(log)) == [TrainerJoined("next")]


async def test_an_idle_coordinator_that_was_replaced_stops_answering(store, monkeypatch):
    monkeypatch.setattr(committer, "TRUST_SECONDS", 0)
    async with coordinate(log := MemoryLog(), store, Policy(lease_seconds=0.1)) as queue:
        writer(log)
        with pytest.raises(FencedError):
            await queue.watcher
        with pytest.raises(UnavailableError, match="taken over"):
            await queue.heartbeat([])


async def test_calls_that_wait_together_share_one_record(store):
    async with coordinate(log := MemoryLog(), store, Policy()) as queue:
        before = log.end()
        await asyncio.gather(*(queue.submit(f"source-{n}", 0, prompts(1)) for n in range(50)))
        assert (log.end() - before, await fates(queue)) == (1, {"pending": 50})


async def test_nothing_is_revealed_before_it_is_durable(store):
    async with coordinate(log := MemoryLog(), store, Policy()) as queue:
        gate = threading.Event()
        log.before_append = gate.wait
        calls = [asyncio.create_task(call) for call in (queue.submit("s", 0, prompts(1)), queue.status(), lease(queue))]
        done, _ = await asyncio.wait(calls, timeout=0.1)
        gate.set()
        assert not done
        assert len((await asyncio.gather(*calls))[2]) == 1


async def test_after_a_failed_write_nothing_more_is_acknowledged(store):
    def full():
        raise OSError("disk full")

    async with coordinate(log := MemoryLog(), store, Policy()) as queue:
        log.before_append = full
        with pytest.raises(UnavailableError, match="disk full"):
            await queue.submit("s", 0, prompts(1))
        log.before_append = lambda: None
        with pytest.raises(UnavailableError, match="disk full"):
            await queue.source("s")


async def test_a_restart_reads_live_work_and_not_history(store, monkeypatch):
    monkeypatch.setattr(committer, "SNAPSHOT_BYTES", 2000)
    async with coordinate(log := MemoryLog(), store, Policy()) as queue:
        for start in range(0, 3000, 10):
            await queue.submit("s", start, prompts(10))
            await queue.complete([result(it, filtered="unwanted") for it in await lease(queue)])
        await queue.submit("s", 3000, prompts(3))
    state, position = snapshots.load(store, log)
    assert position.offset > log.end() / 2
    assert len(state.ledger.tasks) <= 10
    log.records[1 : position.offset - 1] = [b"never read"] * (position.offset - 2)
    async with coordinate(log, store, Policy()) as queue:
        assert await fates(queue) == {"filtered": 3000, "pending": 3}


@pytest.mark.parametrize("fault", ["damaged", "foreign"])
async def test_a_bad_snapshot_is_passed_over(store, monkeypatch, fault):
    monkeypatch.setattr(committer, "SNAPSHOT_BYTES", 0)
    logs = [MemoryLog(), MemoryLog()]
    for count, log in enumerate(logs, 1):
        async with coordinate(log, store, Policy()) as queue:
            for start in range(4):
                await queue.submit("s", start * count, prompts(count))
    [name] = names(store, "snapshots")
    if fault == "damaged":
        store.put(name, [bytes(store.get(name))[:-1]])
    assert snapshots.current(store, logs[0]).fates()["pending"] == 4

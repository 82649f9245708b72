import asyncio
import re
import threading
import time
from pathlib import Path

import pytest

import rollbook
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.pipeline import history, snapshots
from rollbook.schemas.records import Cursor
from tests.support.queues import group, lease, prompts


async def cycle(run, queue, count):
    await queue.submit("s", (await queue.source("s")).count, prompts(count))
    leases = await lease(queue)
    assert all(await queue.complete(run.write_pack(leases, [group(it.claim.task, it.prompt.tokens) for it in leases])))


def test_the_manuals_example_goes_on_where_it_ended_and_leaves_a_sound_run(tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "create_queue" in code]
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(example, {})
    assert capsys.readouterr().out == "['mine:0', 'mine:1']\n['mine:2', 'mine:3']\n"
    run = rollbook.open("runs/queue")
    assert run.gc().compacted == 4
    assert (run.audit().problems, run.status().fates["filtered"]) == ([], 4)
    assert [group.samples[0].tokens.tolist() for page in run.read("late") for group in page] == [[7, 8, 9]] * 4
    with run.folder.log() as log:
        assert not snapshots.current(run.folder.store, log).ledger.tasks


async def test_pages_are_the_same_from_memory_and_from_the_journal(tmp_path, monkeypatch):
    async def pages(queue):
        found = [await queue.read(Cursor(), 2)]
        while found[-1].groups:
            found.append(await queue.read(found[-1].cursor, 2))
        return found

    monkeypatch.setattr(history, "_RECENT_ITEMS", 14)
    run = rollbook.create_queue(tmp_path / "queue")
    async with run.queue() as queue:
        for count in (3, 1, 4, 2):
            await cycle(run, queue, count)
        remembered = await pages(queue)
        assert {page.cursor.position in queue.committer.recent for page in remembered[:-2]} == {False, True}
    async with run.queue() as queue:
        assert await pages(queue) == remembered
    assert [ref.task for page in remembered for ref in page.groups] == [f"s:{n}" for n in range(10)]


async def test_after_a_slow_commit_the_next_leaves_the_event_loop_free_and_calls_share_it(tmp_path, monkeypatch):
    append, threads = SqliteLog.append, []

    def slowly(log, record):
        threads.append(threading.current_thread())
        time.sleep(0.01)
        return append(log, record)

    async with rollbook.create_queue(tmp_path / "queue").queue() as queue:
        monkeypatch.setattr(SqliteLog, "append", slowly)
        for start in range(2):
            await asyncio.gather(*(queue.submit(source, start, prompts(1)) for source in "abc"))
    assert threads[0] is threading.current_thread() and len(threads) == 2 and threads[1] is not threads[0]


async def test_groups_must_match_their_leases(tmp_path):
    run = rollbook.create_queue(tmp_path / "queue")
    async with run.queue() as queue:
        await queue.submit("s", 0, prompts(2))
        with pytest.raises(rollbook.InputError, match="one group for each lease"):
            run.write_pack(await lease(queue), [group("s:1"), group("s:0")])
    assert run.write_pack([], []) == run.read_groups([]) == []


def test_a_plain_queue_keeps_its_settings_and_refuses_what_needs_a_model(tmp_path):
    rollbook.create_queue(tmp_path / "queue", {"queue.max_attempts": 2})
    run = rollbook.create_queue(tmp_path / "queue", {"queue": {"max_pending": 7}})
    assert (run.config.queue.max_attempts, run.config.queue.max_pending) == (2, 7)
    with pytest.raises(rollbook.InputError, match="has no bearing on a plain queue"):
        rollbook.create_queue(tmp_path / "other", {"train.steps": 3})
    with pytest.raises(rollbook.InputError, match="has no tokenizer"):
        run.submit(["text"])
    with pytest.raises(rollbook.InputError, match="no model to train"):
        run.train()

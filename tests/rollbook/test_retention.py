"""Compaction and collection."""

import json
import os
import random
import shutil
from itertools import count

import duckdb
import pytest

import rollbook
from rollbook.infra.store import FileStore, names
from rollbook.pipeline import checkpoints, compaction, moment, packs
from rollbook.schemas.records import Result
from tests.support.commands import command
from tests.support.queues import group, lease, prompts


@pytest.fixture
def run(finished, monkeypatch):
    monkeypatch.setattr(moment, "CHUNK_GROUPS", 2)
    monkeypatch.setattr(compaction, "TABLE_CHUNKS", 2)
    return rollbook.open(finished / "runs/config")


def files(run):
    return [name for name in names(run.folder.store, "") if not name.startswith(("live/", "journal"))]


def test_compaction_changes_no_answer_even_for_a_reader_that_began_before(run):
    frames = (run.samples, run.tasks, run.steps, run.versions)
    before, early = [frame().collect() for frame in frames], run.samples()
    assert run.gc().compacted == 8
    assert (names(run.folder.store, "packs"), len(names(run.folder.store, "tables"))) == ([], 2)
    assert early.collect().equals(before[0])
    assert [group.samples[0].text for page in run.read("late") for group in page] == before[0]["text"][::4].to_list()
    for _ in range(2):
        assert all(frame().collect().equals(expected) for frame, expected in zip(frames, before, strict=True))
        assert run.audit().problems == []
        shutil.rmtree(run.folder.path / "snapshots", ignore_errors=True)
    found = duckdb.sql(f"SELECT task_id, tokens, logprobs, reward, step FROM '{run.folder.path}/tables/*.parquet'")
    assert found.fetchall() == before[0].select("task_id", "tokens", "logprobs", "reward", "step").rows()


def test_a_dry_run_says_what_would_go_and_changes_nothing(run, finished):
    stray = run.folder.path / packs.write(run.folder.store, [group()])[0].pack
    os.utime(stray, (0, 0))
    young = packs.write(run.folder.store, [group()])[0].pack
    before, tight = files(run), ["--set", "train.keep_checkpoints=1", "--set", "weights.keep=1"]
    said = json.loads(command(finished, "gc", "runs/config", "--dry-run", "--json", *tight))
    assert files(run) == before
    assert {it["reason"] for it in said["removals"]} == {"compacted", "orphan", "old checkpoint", "old version"}
    assert "Compacted 8 groups" in command(finished, "gc", "runs/config", *tight)
    assert set(before) - set(files(run)) == {it["name"] for it in said["removals"]}
    assert (names(run.folder.store, "packs"), checkpoints.steps(run.folder.store)) == ([young], [4])
    assert (run.audit().problems, len(run.samples().collect()), run.save_weights(finished / "w").step) == ([], 32, 4)
    with pytest.raises(rollbook.InputError, match="steps 0 and 3 on remain"):
        run.save_weights(finished / "old", 2)


async def test_a_pack_that_may_yet_be_accepted_is_kept_however_old(run):
    more = rollbook.create(run.folder.path, settings={"train.steps": 5})
    async with more.queue() as queue:
        await queue.submit("s", 0, prompts(1))
        [held, *_] = await lease(queue)
        [ref] = packs.write(run.folder.store, [group(held.claim.task)])
        run.gc({"retention.orphan_seconds": 0})
        await queue.complete([Result(held.claim.number, ref)])
    run.gc({"retention.orphan_seconds": 0})
    assert len(run.task(held.claim.task)) == 2


class KilledError(BaseException):
    pass


def test_a_collection_that_is_killed_before_any_one_write_loses_nothing(run, monkeypatch, tmp_path):
    expected, settings = run.samples().collect(), {"weights.keep": 1, "retention.orphan_seconds": 0}
    for last in count():
        copy, writes = rollbook.open(shutil.copytree(run.folder.path, tmp_path / str(last))), count()

        def mortal(method, last=last, writes=writes):
            def write(*arguments, **options):
                if next(writes) == last:
                    raise KilledError
                return method(*arguments, **options)

            return write

        with monkeypatch.context() as patch:
            for name in ("put", "delete"):
                patch.setattr(FileStore, name, mortal(getattr(FileStore, name)))
            try:
                copy.gc(settings)
                break
            except KilledError:
                pass
        for _ in range(2):
            assert (copy.audit().problems, copy.samples().collect().equals(expected)) == ([], True)
            copy.gc(settings)
        assert (names(copy.folder.store, "packs"), len(names(copy.folder.store, "tables"))) == ([], 2)
    assert last > 10


def test_any_flipped_byte_or_missing_file_of_a_table_is_named_and_never_read_as_good(run):
    run.gc()
    expected, rng = run.samples().collect(), random.Random(0)
    for name in [*names(run.folder.store, "tables"), *names(run.folder.store, "catalogue")]:
        path = run.folder.path / name
        sound = path.read_bytes()
        for place in [0, len(sound) - 1, *rng.sample(range(len(sound)), 15)]:
            path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
            assert name in " ".join(run.audit().problems)
            try:
                assert run.samples().collect().equals(expected)  # the byte was in a column that it does not read
            except rollbook.RollbookError as error:
                assert name in str(error)
        path.unlink()
        assert run.audit().problems
        with pytest.raises(rollbook.DamagedError, match=name):
            run.samples().collect()
        path.write_bytes(sound)


def test_samples_are_dropped_only_when_asked_and_their_tasks_stay(run, finished):
    tasks = run.tasks().collect()
    run.gc({"retention.sample_steps": 2})
    assert run.samples().collect()["step"].unique().sort().to_list() == [3, 4]
    assert (run.tasks().collect().equals(tasks), run.audit().problems) == (True, [])
    with pytest.raises(rollbook.InputError, match="up to step 2 were dropped"):
        run.replay(finished / "again")
    assert not (finished / "again").exists()
    assert run.fork(finished / "fork", 3).audit().problems == []

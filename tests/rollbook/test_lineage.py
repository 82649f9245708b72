"""Replays, forks, new scores and imports."""

import errno
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import rollbook
from rollbook.consumers.analysis import rescoring
from rollbook.infra.store import FileStore
from rollbook.pipeline import checkpoints, compaction, moment, snapshots
from rollbook.pipeline.weights.hashing import digest
from tests.support.commands import assert_clean, command, sets
from tests.support.queues import lease, prompts, result
from tests.support.runs import train_in_process, write_jsonl

REWARDS = """
import pathlib

def length(response):
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    return len(response)
"""


@pytest.fixture
def run(finished, monkeypatch):
    monkeypatch.chdir(finished)
    return rollbook.open("runs/config")


def hashes(run):
    return [(version.step, version.hash) for version in run.published()]


def contents(run):
    files = (path for path in run.folder.path.rglob("*") if path.is_file() and "journal.sqlite-" not in path.name)
    return {path: path.read_bytes() for path in files}


def replayed(run, name, settings=(), scores=None):
    with run.replaying(name, dict(settings), scores) as new:
        assert new.folder.is_claimed("train")
    train_in_process(new)
    assert new.audit().problems == []
    return new


def test_a_moved_and_compacted_run_replays_bit_for_bit_with_no_engine_prompts_or_reward(run, finished):
    expected, state = hashes(run), digest(checkpoints.read(run.folder.store, 4)[0])
    run.gc()
    shutil.copytree(run.folder.path, "moved")
    shutil.rmtree("runs")
    for name in ("prompts.jsonl", "scoring.py"):
        Path(name).unlink()
    assert "step 4/4" in command(finished, "replay", "moved", "again")
    again = rollbook.open("again")
    assert (hashes(again), digest(checkpoints.read(again.folder.store, 4)[0])) == (expected, state)
    assert {path.stem for path in again.folder.logs.iterdir()} == {"coordinator", "trainer"}
    assert_clean("again", trained=8)
    assert "step 4/4" not in command(finished, "replay", "moved", "again")
    with pytest.raises(rollbook.InputError, match="a replay with other settings"):
        rollbook.open("moved").replay("again", {"train.clip": 0.1})


def test_a_replay_takes_other_training_settings_and_refuses_those_of_sampling(run):
    other = replayed(run, "other", {"train.learning_rate": 1e-2, "train.steps": 2})
    assert (len(hashes(other)), set(hashes(other)) & set(hashes(run))) == (3, {hashes(run)[0]})
    for key, value in {"rollout.temperature": 0.5, "train.groups": 1, "train.steps": 5}.items():
        with pytest.raises(rollbook.InputError, match=key):
            run.replay("refused", {key: value})


def test_a_fork_with_no_checkpoint_starts_from_its_step_s_weights_and_outlives_its_parent(run, finished):
    before, expected, samples = contents(run), hashes(run), run.samples().collect()
    write_jsonl(finished / "other.jsonl", [{"prompt": f"other {n}"} for n in range(5)])
    (finished / "new.py").write_text(REWARDS)
    changes = {"prompts.path": "other.jsonl", "reward.name": "new.py:length", "train.learning_rate": 3e-3}
    command(finished, "fork", "runs/config", "fork", "--step", 2, *sets(changes | {"rollout.samples": 3}))
    fork = rollbook.open("fork")
    assert fork.samples().collect().equals(samples.filter(pl.col("step") <= 2))
    assert (fork.origin.source, fork.origin.step, hashes(fork)) == (run.folder.location, 2, expected[:3])
    assert all(
        path.stat().st_nlink == 2 for part in ("packs", "versions") for path in (fork.folder.path / part).iterdir()
    )
    assert checkpoints.steps(fork.folder.store) == []
    assert (contents(run), run.audit().problems) == (before, [])
    shutil.rmtree("runs")

    command(finished, "train", "--run", "fork")
    assert_clean("fork", trained=8)
    assert ([step for step, _ in hashes(fork)], hashes(fork)[:3]) == ([0, 1, 2, 3, 4], expected[:3])
    later = fork.samples().filter(pl.col("step") > 2).collect()
    assert (len(later), later["prompt"].str.contains("other").all()) == (12, True)
    assert later["reward"].to_list() == [len(text) for text in later["text"]]
    assert fork.steps().collect()["mismatch"][2] < 1e-4  # the trainer stood on the weights that the engine served
    assert hashes(replayed(fork, "again")) == hashes(fork)  # each step under its own learning rate


@pytest.mark.parametrize("step", [0, 1, 3, 4])
def test_a_fork_of_a_collected_run_takes_nothing_from_after_its_step(run, monkeypatch, step):
    monkeypatch.setattr(moment, "CHUNK_GROUPS", 4)
    monkeypatch.setattr(compaction, "TABLE_CHUNKS", 1)
    expected, samples = dict(hashes(run)), run.samples().collect()
    run.gc({"weights.keep": 1})
    fork = run.fork("fork", step, {"train.steps": max(step, 1)})
    shutil.rmtree("runs")
    assert fork.samples().collect().equals(samples.filter(pl.col("step") <= step))
    assert max(checkpoints.steps(fork.folder.store), default=0) <= step
    assert fork.tasks().collect()["fate"].to_list() == ["trained"] * 2 * step + ["pending"] * (8 - 2 * step)
    if step == 1:  # its weights were collected, and are made again
        train_in_process(fork)
    assert (hashes(fork)[-1], fork.audit().problems) == ((step, expected[step]), [])


def test_a_fork_of_a_fork_reads_its_own_prompts_and_not_its_grandparent_s(run, finished):
    write_jsonl(finished / "other.jsonl", [{"prompt": "other"}])
    second = run.fork("first", 2, {"prompts.path": "other.jsonl"}).fork("second", 1)
    assert second.tasks().collect()["fate"].to_list() == ["trained"] * 2 + ["filtered"] * 6
    with second.folder.log() as log:
        assert snapshots.current(second.folder.store, log).ledger.sources["prompts"].cursor == ""


def test_a_journal_that_was_cut_is_found_in_a_fork_and_in_a_copy_and_is_not_copied(run):
    for made in (run.fork("fork", 2), run.copy("copy")):
        with closing(sqlite3.connect(made.folder.journal, isolation_level=None)) as connection:
            connection.execute("DELETE FROM log WHERE offset = (SELECT max(offset) FROM log)")
        assert "journal.sqlite was cut" in made.audit().problems[0]
        for call in (made.gc, made.samples, lambda made=made: made.copy("again")):
            with pytest.raises(rollbook.DamagedError, match="was cut"):
                call()


async def test_a_copy_forgets_a_partial_that_was_replaced_while_it_was_made(run):
    async with rollbook.create(run.folder.path, settings={"train.steps": 5}).queue() as queue:
        await queue.submit("s", 0, prompts(1))
        await queue.save([result(held, folder="partials") for held in await lease(queue)])
    assert (len(run.audit().problems), run.copy("copy").audit().problems) == (1, [])


def test_what_cannot_be_forked_is_refused_and_leaves_nothing(run):
    for out, step, settings, message in [
        ("fork", 5, {"train.steps": 9}, "published up to 4"),
        ("fork", 2, {"model": "other/model"}, "model cannot change"),
        ("fork", 2, {"prompts.path": "none.jsonl"}, "none.jsonl"),
        ("runs/config/inner", 2, {}, "lies inside"),
        ("runs", 2, {}, "not an empty folder"),
    ]:
        with pytest.raises(rollbook.InputError, match=message):
            run.fork(out, step, settings)
    assert not Path("fork").exists()


def test_two_checkpoints_remain_through_restarts_a_fork_and_a_full_disk(run, monkeypatch):
    expected, fork = hashes(run), run.fork("fork", 3, {"train.steps": 3})
    with run.replaying("again", {"train.checkpoint_every": 1}, None) as again:
        assert again.origin.kind == "replay"
    for steps in (1, 1, 2, 3, 3):
        train_in_process(again, steps)
    assert checkpoints.steps(again.folder.store) == [2, 3]
    put = FileStore.put

    def full(store, name, parts, **options):
        def half():
            yield next(iter(parts))
            raise OSError(errno.ENOSPC, "No space left on device")

        return put(store, name, half() if name.startswith("checkpoints") else parts, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(FileStore, "put", full)
        train_in_process(again)
    assert len(list((again.folder.path / "checkpoints").iterdir())) == 2
    assert checkpoints.newest(again.folder.store)[1].count == 3
    train_in_process(again)
    run.gc({"train.keep_checkpoints": 1})
    assert (checkpoints.steps(again.folder.store), hashes(again)) == ([3, 4], expected)
    assert (checkpoints.steps(run.folder.store), checkpoints.newest(fork.folder.store)[1].count) == ([4], 3)


def test_rescoring_resumes_keeps_the_old_scores_and_can_be_replayed(run, finished, monkeypatch):
    (finished / "new.py").write_text(REWARDS)
    monkeypatch.setattr(moment, "CHUNK_GROUPS", 3)
    monkeypatch.setattr(rescoring, "SAVE_SECONDS", 0)
    before = run.samples().collect()

    def interrupt(done, of):
        raise rollbook.RollbookError(f"stopped at {done} of {of}")

    with pytest.raises(rollbook.RollbookError, match="stopped at 3 of 8"):
        run.rescore("new.py:length", progress=interrupt)
    with pytest.raises(rollbook.InputError, match="do not cover every sample"):
        run.replay("early", scores="length")
    run.gc()
    assert "32 samples have the column reward_length" in command(
        finished, "rescore", "runs/config", "--reward", "new.py:length"
    )
    after = run.samples().collect()
    assert (after.drop("reward_length").equals(before), len(Path("calls").read_text())) == (True, 32)
    assert after["reward_length"].to_list() == [len(text) for text in before["text"]]

    again = replayed(run, "again", scores="length")
    assert again.samples().collect()["reward"].to_list() == after["reward_length"].to_list()
    assert again.steps().collect()["reward"][0] == pytest.approx(after.filter(step=1)["reward_length"].mean())
    (finished / "new.py").write_text(REWARDS + "# changed")
    with pytest.raises(rollbook.InputError, match="earlier code"):
        run.rescore("new.py:length")


def dumped(group, reply, **more):
    row = {"group_index": group, "prompt": f"q{group}", "label": "7", "tokens": [1, 2 + group, *reply]}
    return (
        row | {"response_length": len(reply), "response": "text", "reward": reply[0] % 2, "status": "completed"} | more
    )


def test_slime_s_dumps_become_a_run_that_can_be_read_and_replayed(tmp_path, tiny_model):
    first = [
        dumped(0, [5, 6, 7], loss_mask=[1, 0, 1], rollout_log_probs=np.array([-1, -2, -3], np.float32)),
        dumped(1, [9], reward={"score": np.float64(0.5), "acc": 1}, metadata={"n": np.int64(3)}),
        dumped(0, [8], status="truncated"),
        dumped(1, [4], status="aborted"),
    ]
    torch.save({"rollout_id": 2, "samples": first}, tmp_path / "rollout_2.pt")
    torch.save({"rollout_id": 10, "samples": [dumped(2, [3]), dumped(2, [4])]}, tmp_path / "rollout_10.pt")
    run = rollbook.import_slime(tmp_path / "run", tmp_path, model=str(tiny_model))
    found = run.samples().collect()
    assert found.select("step", "tokens", "reward", "finish_reason").rows() == [
        (1, [5, 6, 7], 1, "stop"),
        (1, [8], 0, "length"),
        (1, [9], 0.5, "stop"),
        (1, [4], None, "stop"),
        (2, [3], 1, "stop"),
        (2, [4], 0, "stop"),
    ]
    assert found.select("loss_mask", "logprobs", "prompt_tokens").row(0) == ([True, False, True], [-1, -2, -3], [1, 2])
    assert (np.isnan(found["logprobs"][1][0]), json.loads(found["metadata"][2])) == (True, {"n": 3})
    run.gc()
    run.report(tmp_path / "report.html")
    assert (run.audit().problems, run.samples().collect().equals(found)) == ([], True)
    assert len({hash for _, hash in hashes(replayed(run, tmp_path / "again", {"train.learning_rate": 1e-2}))}) == 3


def test_a_dump_that_holds_code_or_is_broken_is_refused_and_nothing_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for content, message in [
        ({"samples": [dumped(0, [5], metadata=Trap())]}, "not plain data"),
        ({"samples": [dumped(0, [5], loss_mask=[1, 1])]}, "sample 0 cannot be read: it has 1 response tokens, 2 mask"),
        ({"samples": [dumped(0, [5], reward={"a": 1, "b": 2})]}, "--reward-key"),
        ({"weights": torch.zeros(1)}, "no list of samples"),
    ]:
        torch.save(content, tmp_path / "0.pt")
        with pytest.raises(rollbook.InputError, match=message):
            rollbook.import_slime(tmp_path / "run", tmp_path / "0.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["0.pt"]

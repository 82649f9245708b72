import json
import re
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest

import rollbook
from tests.support.commands import Background, all_gone, assert_clean, command, sets, wait_for
from tests.support.models import make_model, reference_logprobs

RUN = "runs/config"


def test_a_run_prints_each_step_and_accounts_for_every_task(finished):
    output = (finished / "output.txt").read_text()
    assert re.findall(r"^step (\d)/4  reward .* lag 0.0  clip .* mismatch ", output, re.MULTILINE) == list("1234")
    assert "8 submitted: 0 pending, 0 leased, 0 ready, 8 trained" in output
    expected = {
        "submitted": 8,
        "pending": 0,
        "leased": 0,
        "ready": 0,
        "trained": 8,
        "filtered": 0,
        "stale": 0,
        "dead": 0,
    }
    assert json.loads(command(finished, "audit", RUN, "--json")) == expected | {"problems": []}
    status = json.loads(command(finished, "status", RUN, "--json"))
    assert (status["live"], status["step"], status["waiting_for"]) == (False, 4, "nothing: the run is finished")


def test_the_engine_served_the_trainer_s_hash_at_every_version(finished):
    served = re.findall(r"serving version (\d+), hash (\w+)", (finished / RUN / "logs/engine-1.log").read_text())
    published = [(str(version.id), version.hash) for version in rollbook.open(finished / RUN).published()]
    assert served[:4] == published[:4]
    assert len({hash for _, hash in published}) == 5


@pytest.mark.parametrize("step", [0, 2, 3])
def test_the_weights_of_a_step_give_the_logprobs_that_were_stored_for_the_next(finished, step):
    command(finished, "weights", RUN, "out", "--step", step)
    row = rollbook.open(finished / RUN).samples().filter(pl.col("step") == step + 1).collect().row(-1, named=True)
    assert set(row["versions"]) == {step}
    assert reference_logprobs(finished / "out", row["prompt_tokens"], row["tokens"]) == pytest.approx(
        row["logprobs"], abs=1e-4
    )
    assert "not an empty folder" in command(finished, "weights", RUN, "out", code=2)


def test_a_finished_run_is_left_alone_and_more_steps_extend_it(finished):
    run = rollbook.open(finished / RUN)
    before = run.samples().collect()
    assert "step " not in command(finished, "train", "config.toml")
    output = command(
        finished, "train", "--run", RUN, *sets({"train.steps": 50, "prompts.epochs": 2, "weights.keep": 2})
    )
    assert "The prompts ran out at step 9 of 50" in output
    assert run.samples().collect().head(len(before)).equals(before)
    assert_clean(finished / RUN, trained=18)
    assert "deleted under weights.keep" in command(finished, "weights", RUN, "out", "--step", 2, code=2)
    assert "its steps go from 0 to 9" in command(finished, "weights", RUN, "out", "--step", 10, code=2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.stepz", 3),
        ("train.steps", 3),
        ("train.groups", 3),
        ("rollout.temperature", 0.5),
        ("model", "some/other"),
        ("prompts.path", "scoring.py"),
        ("reward.name", "math"),
    ],
)
def test_a_config_that_does_not_match_the_run_is_refused_by_key(finished, key, value):
    before = (finished / RUN / "run.json").read_text()
    output = command(finished, "train", "config.toml", *sets({key: value}), code=2)
    assert re.fullmatch(rf"error: .*config key {key}\b.*\n", output)
    assert (finished / RUN / "run.json").read_text() == before


def test_inputs_may_move_but_not_change(finished, tiny_model):
    config, run = finished / "config.toml", finished / RUN
    moved = shutil.copytree(tiny_model, finished / "moved")
    assert rollbook.create(run, config, {"model": moved}).config.model == str(moved)
    make_model(moved, seed=1)
    with pytest.raises(rollbook.InputError, match="config key model"):
        rollbook.create(run)
    with (finished / "prompts.jsonl").open("a") as file:
        file.write('{"prompt": "one more"}\n')
    with pytest.raises(rollbook.InputError, match=r"config key prompts\.path"):
        rollbook.create(run, config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts.path": "absent.jsonl"}, "there is no prompt file"),
        ({"prompts.prompt_key": "text"}, "none of the first 9 rows can be used. prompts.jsonl:1"),
        ({"reward.name": "scoring.py:absent"}, "reward.name"),
        ({"model": "./absent"}, "there is no folder"),
        ({"model": "."}, "must hold config.json"),
        ({"rollout.max_new_tokens": 512}, "the context is 512"),
    ],
)
def test_bad_inputs_are_refused_before_anything_is_created(project, monkeypatch, settings, message):
    monkeypatch.chdir(project)
    with pytest.raises(rollbook.InputError, match=re.escape(message)):
        rollbook.create("run", "config.toml", settings)
    assert not (project / "run").exists()


def test_a_folder_with_other_files_is_not_made_a_run(project):
    assert "neither a run nor an empty folder" in command(project, "train", "config.toml", "--run", ".", code=2)
    assert "is not a run" in command(project, "status", ".", code=2)


def test_a_dry_run_shows_the_config_and_bad_rows_and_writes_nothing(project):
    with (project / "prompts.jsonl").open("a") as file:
        file.write("oops\n")
    output = command(project, "train", "config.toml", "--dry-run")
    assert "train.groups = 2" in output
    assert "1 of the first 10 rows would be refused\n# prompts.jsonl:10: " in output
    assert not (project / "runs").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_live_run_has_one_owner_and_a_signal_stops_it_cleanly(finished, number):
    run, arguments = rollbook.open(finished / RUN), ["train", "config.toml", *sets({"train.steps": 10_000})]
    with Background(finished, *arguments) as training:
        wait_for(lambda: run.status().step > 6)
        if number == signal.SIGINT:
            assert "another train process" in command(finished, *arguments, code=2)
            assert "a coordinator is already serving" in command(finished, "serve", RUN, code=2)
        assert re.search(r"^trainer +pid \d+", command(finished, "status", RUN), re.MULTILINE)
        assert run.audit().problems == []
        processes = training.process.children(recursive=True)
        training.process.send_signal(number)
        assert "Run the same command to go on" in training.finish(128 + number)
    assert all_gone(processes)
    status = run.status()
    assert not status.live
    assert (finished / RUN / f"checkpoints/{status.step:06d}.safetensors").exists()
    assert_clean(finished / RUN, trained=2 * status.step)


@pytest.mark.slow
def test_a_reward_that_always_fails_stops_the_run_and_its_tasks_can_be_retried(project):
    working = (project / "scoring.py").read_text()
    (project / "scoring.py").write_text("def score(response): raise KeyError('\\x1b[31m' + 'gold')")
    output = command(project, "train", "config.toml", *sets({"supervisor.max_dead_in_a_row": 3}), code=2)
    assert re.search(r"error: \d+ tasks in a row have died.*the reward raised KeyError.*gold", output)
    assert "\x1b" not in output
    run = rollbook.open(project / RUN)
    assert run.samples().collect().is_empty()
    (project / "scoring.py").write_text(working)
    assert re.match(r"\d+ dead tasks are pending again", command(project, "retry", RUN))
    assert run.train(quiet=True).fates["dead"] == 0
    assert_clean(project / RUN, trained=8)


def test_an_engine_that_never_works_ends_the_run_with_every_task_pending(finished):
    for path in (finished / RUN / "versions").glob("000004-*"):
        path.write_bytes(path.read_bytes()[:-1])
    settings = {"train.steps": 5, "rollout.outage_seconds": 3}
    output = command(finished, "train", "config.toml", *sets(settings), code=2)
    assert "error: rollout-1: no engine has worked for 3 s" in output
    fates = rollbook.open(finished / RUN).status().fates
    assert (fates["pending"], fates["leased"], fates["dead"]) == (2, 0, 0)


def test_weights_that_overflow_are_never_published_or_checkpointed(project):
    settings = {"train.learning_rate": 1e6, "weights.dtype": "float16", "train.checkpoint_every": 1}
    assert "NaN or infinit" in command(project, "train", "config.toml", *sets(settings), code=2)
    assert [version.step for version in rollbook.open(project / RUN).published()] == [0]
    assert not (project / RUN / "checkpoints").exists()


def test_importing_rollbook_and_asking_for_status_load_nothing_heavy(finished):
    program = (
        "import sys, rollbook.cli; rollbook.open(sys.argv[1]).status();"
        "print(*{'torch', 'transformers', 'polars', 'pyarrow', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, finished / RUN], text=True) == "\n"

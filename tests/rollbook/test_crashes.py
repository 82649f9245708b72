"""kill -9 of each role, and of everything at once."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress

import polars as pl
import psutil
import pytest

import rollbook
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights.hashing import digest
from tests.support.commands import Background, all_gone, assert_clean, command, sets, wait_for

ROLES = ["serve", "produce", "rollout", "engine", "trainer", "rollbook.consumers.rewards.host"]
SEED = int(os.environ.get("KILL_SEED", 0))
UNCHANGING = pl.exclude("fate", "step", "lag")


@pytest.mark.parametrize("staleness", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_survives_the_death_of_each_role_and_of_all(project, staleness):
    rng, steps = random.Random(f"{SEED}/{staleness}"), 120
    settings = {"train.steps": steps, "train.max_staleness": staleness, "train.checkpoint_every": 7}
    settings |= {"rollout.workers": 1 + (staleness > 0), "rollout.max_new_tokens": 16}
    if staleness:  # this one is also compacted as it goes, and its coordinator freezes instead of dying
        settings |= {"retention.every_seconds": 5, "supervisor.silence_seconds": 6}
    run = rollbook.create(project / "run", project / "config.toml", settings)
    (project / "hold").touch()
    seen = []

    def random_moment():
        step = run.status().step
        wait_for(lambda: run.status().step > step)
        time.sleep(rng.uniform(0, 0.4))
        seen.append(run.samples().collect())

    for victims in (rng.sample(ROLES, len(ROLES)), []):
        with Background(project, "train", "--run", "run") as training:
            for victim in victims:
                random_moment()
                training.role(victim).send_signal(signal.SIGSTOP if staleness and victim == "serve" else signal.SIGKILL)
            random_moment()
            processes = [training.process, *training.process.children(recursive=True)]
            for process in processes if victims else processes[:1]:  # the second time, only the supervisor
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            assert all_gone(processes)
        assert run.audit().problems == []
    (project / "hold").unlink()
    command(project, "train", "--run", "run")

    assert_clean(project / "run", trained=2 * steps)
    samples = run.samples().collect()
    assert not samples.select("task_id", "sample_index").is_duplicated().any()
    assert dict(samples["step"].value_counts().rows()) == dict.fromkeys(range(1, steps + 1), 8)
    assert samples["lag"].max() <= staleness
    assert (project / "run/tables").exists() == bool(staleness)
    for earlier in seen:
        assert samples.head(len(earlier)).select(UNCHANGING).equals(earlier.select(UNCHANGING))
    # A retrained step whose bits differed would have been published a second time.
    assert [version.step for version in run.published()] == list(range(steps + 1))

    final = digest(checkpoints.read(run.folder.store, steps)[0])
    shutil.rmtree(project / "run/checkpoints")
    command(project, "train", "--run", "run")
    assert digest(checkpoints.read(run.folder.store, steps)[0]) == final
    assert len(run.published()) == steps + 1


def test_a_role_that_keeps_dying_ends_the_run(finished):
    with Background(
        finished, "train", "config.toml", *sets({"train.steps": 9, "supervisor.max_restarts": 1})
    ) as training:
        for _ in range(2):
            engine = training.role("engine")
            engine.kill()
            all_gone([engine])
        assert "error: engine-1 died 2 times in a row: it got SIGKILL" in training.finish(2)


@pytest.mark.slow
def test_a_run_goes_on_without_an_engine_that_keeps_dying_if_it_has_another(finished):
    settings = {"train.steps": 9, "supervisor.max_restarts": 0, "engine.count": 2}
    with Background(finished, "train", "config.toml", *sets(settings)) as training:
        training.role("engine-2").kill()
        assert "Going on without engine-2" in training.finish()
    assert_clean(finished / "runs/config", trained=18)

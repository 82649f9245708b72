import json
import re
from math import comb
from statistics import fmean

import polars as pl
import pytest

import rollbook
from tests.support.commands import Background, assert_clean, command, sets, wait_for
from tests.support.runs import write_jsonl

RUN = "runs/config"
# While a file `gate` stands beside it, the fourth prompt of the set is not scored a second time.
REWARD = """
import pathlib, time

def score(tokens, label):
    here = pathlib.Path(__file__).parent
    if label == "held 3":
        with (here / "calls").open("a") as calls:
            calls.write(".")
        while (here / "calls").stat().st_size > 4 and (here / "gate").exists():
            time.sleep(0.02)
    return sum(token % 2 for token in tokens) / len(tokens)
"""
SETTINGS = {
    "train.steps": 3,
    "train.max_staleness": 2,
    "rollout.concurrency": 2,
    "evaluation.sets": "held.jsonl",
    "evaluation.every": 2,
    "evaluation.samples": 4,
    "evaluation.k": "1,2",
    "evaluation.pass_reward": 0.6,
    "charts.tensorboard": "board",
}


@pytest.mark.slow
def test_an_asynchronous_run_that_is_killed_in_an_evaluation_makes_each_once_at_one_version(project):
    write_jsonl(project / "held.jsonl", [*({"prompt": f"held {n}", "label": f"held {n}"} for n in range(6)), {}])
    (project / "scoring.py").write_text(REWARD)
    for name in ("gate", "calls"):
        (project / name).touch()
    with Background(project, "train", "config.toml", *sets(SETTINGS)) as train:
        wait_for(lambda: (project / "calls").stat().st_size > 4)
        run = rollbook.open(project / RUN)
        assert run.status().waiting_for.startswith("the evaluation of held at step 2")
        assert run.evaluations().collect()["step"].to_list() == [0]
        for role in [train.role(word) for word in ("serve", "engine", "rollout", "produce", "trainer")]:
            role.kill()
        (project / "gate").unlink()
        output = train.finish()
    assert re.findall(r"^evaluation held at step (\d)", output, re.MULTILINE) == list("023")
    assert_clean(project / RUN, trained=6)

    steps = {version.id: version.step for version in run.published()}
    found = run.evaluations().collect()
    assert found.select("step", "prompts", "dead", "samples").rows() == [(step, 7, 1, 24) for step in (0, 2, 3)]
    for row in found.iter_rows(named=True):
        samples = run.samples().filter(pl.col("task_id").str.starts_with(f"eval-held-{row['step']}:")).collect()
        assert {version for versions in samples["versions"] for version in versions} == {row["version"]}
        assert (steps[row["version"]], set(samples["fate"])) == (row["step"], {"filtered"})
        passed = samples.group_by("task_id").agg((pl.col("reward") >= 0.6).sum())["reward"]
        assert row["pass@2"] == pytest.approx(fmean(1 - comb(4 - count, 2) / comb(4, 2) for count in passed))
        assert row["reward"] == pytest.approx(samples["reward"].mean())
    newest = json.loads(command(project, "status", RUN, "--json"))["evaluations"][-1]
    assert (newest["step"], newest["pass_at"]["2"]) == (3, pytest.approx(found["pass@2"][-1]))

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    charted = EventAccumulator(str(project / "board/config")).Reload().Scalars("evaluation/held/reward")
    stored = dict(rollbook.open(project / RUN).evaluations().select("step", "reward").collect().rows())
    assert {it.step: it.value for it in charted} == pytest.approx(stored)

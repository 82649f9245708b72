"""Whole runs of episodes."""

import json
import os
from pathlib import Path

import polars as pl
import pytest

import rollbook
from rollbook.consumers.models import source
from tests.support import sglang
from tests.support.commands import assert_clean, command, sets

EXAMPLES = Path(__file__).parents[2] / "examples"
ROLLOUT = """
import os, pathlib
from rollbook.consumers.engines.pool import Pool

ASKED = pathlib.Path(__file__).with_name("asked")

def noted(pool, request, generate=Pool.generate):
    with ASKED.open("a") as file:
        file.write(f"{request.draws[0].seed}\\n" * bool(request.affinity))
    return generate(pool, request)

Pool.generate = noted

async def rollout(task, episode):
    first = await episode.chat(task.messages)
    second = await episode.generate(first, "OUTPUT")
    await episode.saved()
    if task.id == "prompts:1" and not (killed := ASKED.with_name("killed")).exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    await episode.generate(second, "OUTPUT")
    await episode.chat([{"role": "user", "content": "Again."}], max_tokens=3)
"""


@pytest.mark.slow
def test_episodes_outlive_a_killed_worker_and_are_trained_compacted_and_exported(project):
    (project / "own.py").write_text(ROLLOUT)
    settings = {"agent.rollout": "own.py:rollout", "agent.concurrency": 1, "train.steps": 2}
    command(project, "train", "config.toml", *sets(settings))
    asked = (project / "asked").read_text().split()
    assert (project / "killed").exists()
    assert len(asked) == len(set(asked)) == 2 * 2 * 4 * 4
    run = rollbook.open(project / "runs/config")
    assert run.steps().collect()["mismatch"].max() < 1e-3
    samples = run.samples().collect()
    assert samples["rollout"].to_list() == [0, 0, 1, 1, 2, 2, 3, 3] * 4
    assert {run.decode(it) for it in samples.filter(pl.col("sample_index") % 2 == 1)["prompt_tokens"]} == {
        "<s>user:Again.</s><s>"
    }
    assert run.gc().compacted
    assert run.samples().collect().equals(samples)
    assert run.samples().filter(rollout=3).collect().equals(samples.filter(rollout=3))
    assert_clean(project / "runs/config", trained=4)
    assert run.export(project / "chat.jsonl", chat=True) == 32
    first = json.loads((project / "chat.jsonl").read_text().splitlines()[0])
    assert [message["role"] for message in first["messages"]] == ["user", "assistant"] * 3


def train_example(folder, name, settings=(), environment=os.environ):
    small = {"train.steps": 2, "train.groups": 1, "train.checkpoint_every": 100}
    command(folder, "train", EXAMPLES / f"{name}.toml", *sets(small | dict(settings)), environment=environment)
    run = rollbook.open(folder / "runs" / name)
    assert_clean(run.folder.path, trained=2)
    assert run.export(folder / "chat.jsonl", chat=True) == 8
    turns = [it for line in (folder / "chat.jsonl").read_text().splitlines() for it in json.loads(line)["messages"]]
    assert any(it["role"] == "tool" and it["content"].isdigit() for it in turns)
    assert (run.steps().collect()["mismatch"].max() or 0) < 1e-3


@pytest.mark.slow
@pytest.mark.xdist_group("real_model")
def test_a_real_model_trains_through_the_calculator(tmp_path):
    train_example(tmp_path, "calculator")


@pytest.mark.sglang
@pytest.mark.timeout(900)
@pytest.mark.xdist_group("real_model")
async def test_a_real_model_trains_through_the_agent_on_sglang(tmp_path):
    with sglang.server(source.locate("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path) as launched:
        await sglang.until_ready(launched)
        settings = {"engine.kind": "sglang", "sglang.urls": launched.address.url}
        train_example(tmp_path, "agent", settings, os.environ | sglang.keys(launched))

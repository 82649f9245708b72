"""Trainers as processes that are killed, on runs whose groups are ready."""

import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from rollbook.consumers.trainer import loop
from rollbook.pipeline import checkpoints
from tests.support.commands import ENVIRONMENT, Background, all_gone, assert_clean, wait_for
from tests.support.training import stocked_run

EXAMPLE = Path(__file__).parents[2] / "examples/own_trainer.py"
# It runs the example, and kills it as it reports a step, while that step's version may still be on its way.
KILLED_AT_STEP_3 = """
import os, runpy, sys
runpy.run_path(sys.argv.pop(1), {"print": lambda text, **_: "step 3:" in text and os.kill(os.getpid(), 9)})
"""


@pytest.mark.slow
def test_the_example_trainer_ends_with_the_same_weights_after_kill_9(tiny_model, tmp_path, monkeypatch, capsys):
    def finish(name):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / name), str(tmp_path / f"{name}.safetensors")])
        runpy.run_path(str(EXAMPLE))
        return [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]

    whole, killed = (stocked_run(tmp_path / name, tiny_model, 4, checkpoint_every=2) for name in ("whole", "killed"))
    assert len(finish("whole")) == 4
    command = [sys.executable, "-c", KILLED_AT_STEP_3, EXAMPLE, "killed", "killed.safetensors"]
    assert subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, timeout=200).returncode == -9
    assert finish("killed") == ["step 3", "step 4"]
    hashes = [(version.step, version.hash) for version in whole.published()]
    assert [(version.step, version.hash) for version in killed.published()] == hashes
    assert len({hash for _, hash in hashes}) == 5
    assert_clean(tmp_path / "killed", trained=12)
    assert len(EXAMPLE.read_text().splitlines()) < 60


# The second rank waits in its third step, to be killed there.
LOSS = """
import os, pathlib, time
from rollbook.consumers.trainer.losses import grpo

def loss(tokens):
    if os.environ.get("RANK") == "1" and pathlib.Path("run/checkpoints/000002.safetensors").exists():
        pathlib.Path("pid").write_text(f"{os.getpid()}\\n")
        time.sleep(200)
    return grpo(tokens)
"""


@pytest.mark.slow
def test_ranks_listen_on_loopback_end_together_and_leave_a_run_that_one_rank_finishes(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(LOSS)
    settings = {"ranks": 2, "checkpoint_every": 2, "loss": "mine.py:loss", "folder": str(tmp_path), "device": "cpu"}
    run, pid = stocked_run(tmp_path / "run", tiny_model, 4, **settings), tmp_path / "pid"
    with Background(tmp_path, "serve", "run"), Background(tmp_path, "trainer", "run") as trainer:
        wait_for(lambda: trainer.process.poll() is not None or (pid.exists() and pid.read_text().endswith("\n")))
        ranks = trainer.process.children()
        listening = [it.laddr.ip for rank in ranks for it in rank.net_connections() if it.status == psutil.CONN_LISTEN]
        assert (len(ranks), set(listening)) == (2, {"127.0.0.1"}), trainer.log.read_text()
        next(rank for rank in ranks if rank.pid == int(pid.read_text())).kill()
        trainer.finish(-9)
        all_gone(ranks)
        assert len(checkpoints.files(run.folder.store, 2)) == 2
        with run.trainer() as link:
            loop.train(link, run.folder, run.folder.manifest(), torch.device("cpu"))
    assert [version.step for version in run.published()] == [0, 1, 2, 3, 4]
    assert_clean(tmp_path / "run", trained=12)

"""The `rollbook` command as a user runs it, on a tiny model."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

import rollbook
from tests.support.runs import write_jsonl

COMMAND = [sys.executable, "-P", "-m", "rollbook"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
CONFIG = """
model = {model}
[prompts]
path = "prompts.jsonl"
[rollout]
samples = 4
max_new_tokens = 8
save_seconds = 0.05
[reward]
name = "scoring.py:score"
[train]
steps = 4
groups = 2
learning_rate = 1e-3
checkpoint_every = 3
[weights]
anchor_every = 3
"""
# While a file `hold` stands beside it, the reward is slow, so that a test can act before the run ends.
REWARD = """
import pathlib, time

def score(tokens):
    time.sleep(0.03 * pathlib.Path(__file__).with_name("hold").exists())
    return sum(token % 2 for token in tokens) / len(tokens)
"""


def make_project(folder, model):
    write_jsonl(folder / "prompts.jsonl", [{"prompt": f"question {n}" + "?" * n, "label": n} for n in range(9)])
    (folder / "scoring.py").write_text(REWARD)
    (folder / "config.toml").write_text(CONFIG.format(model=json.dumps(str(model))))
    return folder


def sets(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def command(folder, *arguments, code=0, program=COMMAND, environment=ENVIRONMENT):
    """Returns all that it printed."""
    done = subprocess.run([*program, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def assert_clean(path, trained):
    found = rollbook.open(path).audit()
    assert found.problems == []
    assert (found.fates["trained"], sum(found.fates.values())) == (trained, found.submitted)


class Background:
    """A command that is killed at the end of the block, if it is still running."""

    def __init__(self, folder, *arguments, environment=ENVIRONMENT):
        self.log = folder / f"output-{time.monotonic_ns()}.txt"
        with self.log.open("w") as output:
            self.process = psutil.Popen(
                [*COMMAND, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def until(self, condition):
        def alive_and_true():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        return wait_for(alive_and_true)

    def wait_to_say(self, text):
        self.until(lambda: text in self.log.read_text())

    def role(self, word):
        """The process whose command line has this word, once it runs."""

        def find():
            with suppress(psutil.Error):
                return next((child for child in self.process.children(recursive=True) if word in child.cmdline()), None)

        return self.until(find)

    def finish(self, code=0):
        assert self.process.wait(240) == code, self.log.read_text()
        return self.log.read_text()


def all_gone(processes, seconds=10):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return wait_for(lambda: not any(map(alive, processes)), seconds)

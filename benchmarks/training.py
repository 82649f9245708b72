"""Trained samples a second: `rollbook train` beside TRL's GRPOTrainer, one after the other on the same cores.

Both sides have the same model, precision, prompts in the same order, batch, reward, loss and optimiser. Each is a
new process, and a step ends when its weights can be sampled from: for us when its delta is stored, and for TRL when
the optimiser returns. The rate covers all from the end of the first step to the end of the last, so ours includes
the journal, every delta and each checkpoint on the way. TRL saves nothing. `start` is the time to the end of the
first step, and `whole` is the process's life, which for us ends with a checkpoint. `reward` is the mean over the last
third of the steps.

Both keep float32 master weights and compute in `--precision`. Ours also rounds the weights to the checkpoint's
bfloat16, as it publishes them; `--set weights.dtype=float32` turns that off.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from results import Results, arguments

import rollbook

ROOT = Path(__file__).parents[1]
CASES = {"demo": (ROOT / "rollbook/demo/demo.toml", 15), "gsm8k": (ROOT / "examples/gsm8k.toml", 4)}  # and the steps


class Timed(NamedTuple):
    ends: list[float]  # of each step, in seconds since the process was started
    rewards: list[list[float]]  # of each step's trained samples
    tokens: int
    whole: float

    def rate(self) -> float:
        return sum(map(len, self.rewards[1:])) / (self.ends[-1] - self.ends[0])

    def figures(self, prefix: str = "") -> dict[str, float]:
        last_third = self.rewards[len(self.rewards) * 2 // 3 :]
        figures = {
            "reward": fmean(reward for step in last_third for reward in step),
            "start": self.ends[0],
            "whole": self.whole,
            "tokens": self.tokens,
        }
        return {prefix + name: value for name, value in figures.items()}


def timed(command: list, environment: dict[str, str]) -> tuple[float, float]:
    """When it began, and how long it took."""
    began = time.time()
    subprocess.run([sys.executable, *map(str, command)], env=os.environ | environment, stdout=sys.stderr, check=True)
    return began, time.time() - began


def ours(folder: Path, config: Path, settings: dict, environment: dict[str, str]) -> Timed:
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    began, whole = timed(["-m", "rollbook", "train", config, "--run", folder, *sets], environment)
    run = rollbook.open(folder)
    if problems := run.audit().problems:
        sys.exit(f"the audit failed: {problems[0]}")
    ends = [(folder / version.delta.name).stat().st_mtime - began for version in run.published()[1:]]
    trained = run.samples().drop_nulls(["step", "reward"]).select("step", "reward", "tokens").collect()
    rewards = trained.group_by("step").agg("reward").sort("step")["reward"].to_list()
    return Timed(ends, rewards, trained["tokens"].list.len().sum(), whole)


def theirs(folder: Path, environment: dict[str, str]) -> Timed:
    """TRL, on the settings and the prompts of our finished run."""
    import msgspec

    run = rollbook.open(folder)
    trained = run.samples().drop_nulls("step").unique("task_id").sort("step", "task_id")
    prompts = trained.select("prompt_tokens", "label").collect().to_dicts()
    job, out = folder.with_suffix(".job"), folder.with_suffix(".out")
    job.write_bytes(msgspec.json.encode({"config": run.config.flat(), "prompts": prompts}))
    began, whole = timed([Path(__file__).with_name("training_peer.py"), job, out], environment)
    found = json.loads(out.read_text())
    return Timed([end - began for end in found["ends"]], found["rewards"], found["tokens"], whole)


def main() -> None:
    data = os.environ.get("ROLLBOOK_TEST_DATA")
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--gsm8k", type=Path, default=data and Path(data, "gsm8k_test.jsonl"), help="its JSONL file")
    parser.add_argument("--steps", type=int, help="at least 2; by default 15 for demo and 4 for gsm8k")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as seed or train.groups")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    if "gsm8k" in options.cases and not (options.gsm8k and options.gsm8k.is_file()):
        print("Skipping gsm8k: give its file with --gsm8k, or its folder as ROLLBOOK_TEST_DATA.", file=sys.stderr)
        options.cases.remove("gsm8k")

    results, environment = Results(), {"OMP_NUM_THREADS": str(options.threads)}
    for case in options.cases:
        config, steps = CASES[case]
        settings = {"train.steps": options.steps or steps}
        settings |= dict.fromkeys(["train.precision", "engine.precision"], options.precision)
        settings |= {"prompts.path": options.gsm8k.resolve()} if case == "gsm8k" else {}
        settings |= dict(it.split("=", 1) for it in options.set)
        with tempfile.TemporaryDirectory() as scratch:
            own = ours(Path(scratch, case), config, settings, environment)
            peer = theirs(Path(scratch, case), environment)
        results.add(case, own.rate(), peer.rate(), "/s", **own.figures(), **peer.figures("peer_"))
        for name, side in (("ours", own), ("TRL", peer)):
            print(f"  {name:<4} reward by step", *(f"{fmean(step):.2f}" for step in side.rewards), flush=True)
    results.finish(options.json)


if __name__ == "__main__":
    main()

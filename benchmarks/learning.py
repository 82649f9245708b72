"""Whether synchronous, asynchronous and repeatedly killed runs learn alike: the demo, over several seeds.

A killed run is synchronous. Its coordinator, worker, engine and trainer each get a kill -9 at some step, and once
every process does. Each run must pass its audit. A run's result is its mean reward over the last third of its steps.
The peer is the synchronous runs' mean. Finished runs stay in FOLDER, less their checkpoints, and are not run again.
"""

import json
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
from results import Results, arguments

import rollbook

DEMO = Path(__file__).parents[1] / "rollbook/demo/demo.toml"
COLOURS = {"synchronous": "#0072b2", "asynchronous": "#e69f00", "killed": "#cc79a7"}
EVERYTHING = "everything"
VICTIMS = ("serve", "rollout", "engine", "trainer", EVERYTHING)
_POLL_SECONDS = 0.3


class Training:
    """`rollbook train` on a run, as a process of its own."""

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, path.with_suffix(".log")
        self._start()

    def _start(self) -> None:
        with self._log.open("a") as log:
            command = [sys.executable, "-m", "rollbook", "train", "--run", str(self._path)]
            self._process = psutil.Popen(command, stdout=log, stderr=log)

    def reach(self, step: int) -> None:
        run = rollbook.open(self._path)
        while self._process.poll() is None and run.status().step < step:
            time.sleep(_POLL_SECONDS)

    def kill(self, victim: str) -> bool:
        """Whether it was there to be killed."""
        found = []
        with suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            found = family if victim == EVERYTHING else [it for it in family if victim in it.cmdline()[4:5]]
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if found and victim == EVERYTHING:
            psutil.wait_procs(found, 5)
            self._start()
        return bool(found)

    def finish(self) -> None:
        if self._process.wait():
            sys.exit(f"training failed; see {self._log}")

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()  # its roles die with it


def train(path: Path, config: Path, settings: dict, victims: list[str], rng: random.Random) -> dict:
    began, kills = time.monotonic(), 0
    run = rollbook.create(path, config, settings)
    steps, training = run.config.train.steps, Training(path)
    try:
        for number, victim in enumerate(victims, 1):
            training.reach(max(1, number * steps // (len(victims) + 1)))
            time.sleep(rng.uniform(0, 2))
            kills += training.kill(victim)
        training.finish()
    finally:
        training.close()
    audit, trained = run.audit(), run.steps().collect()
    if audit.problems or audit.fates["trained"] != steps * run.config.train.groups:
        sys.exit(f"the audit of {path} failed: {audit.problems or audit.fates}")
    shutil.rmtree(path / "checkpoints")
    return {
        "rewards": trained["reward"].to_list(),
        "lag": trained["lag"].mean(),
        "kills": kills,
        "seconds": time.monotonic() - began,
    }


def outcome(folder: Path, mode: str, seed: int, config: Path, settings: dict) -> dict:
    """An unfinished run starts afresh, since going on with it would make it a killed one."""
    path, asked = folder / f"{mode}-{seed}", {"config": config.read_text(), "settings": settings}
    record = path.with_suffix(".json")
    if not record.exists():
        shutil.rmtree(path, ignore_errors=True)
        rng = random.Random(seed)
        victims = rng.sample(VICTIMS, len(VICTIMS)) if mode == "killed" else []
        record.write_text(json.dumps({"asked": asked} | train(path, config, settings, victims, rng)))
    found = json.loads(record.read_text())
    if found["asked"] != asked:
        sys.exit(f"{path} was run with other settings; give another folder")
    rewards = " ".join(f"{reward:.2f}" for reward in found["rewards"])
    facts = f"{found['seconds']:.0f} s, {found['kills']} kills, mean lag {found['lag']:.2f}, audit clean"
    print(f"{path.name:<16}{rewards}  ({facts})", flush=True)
    return found


def final(rewards: list[float]) -> float:
    return fmean(rewards[len(rewards) * 2 // 3 :])


def plot(curves: dict[str, list[list[float]]]) -> str:
    """Reward by step: a thin line for each run, and a thick one for each mode's mean."""
    steps = len(curves["synchronous"][0])
    left, right, top, bottom = 56, 620, 16, 276

    def x(step: int) -> float:
        return round(left + (right - left) * (step - 1) / max(1, steps - 1), 1)

    def y(reward: float) -> float:
        return round(bottom - (bottom - top) * reward, 1)

    def line(rewards: list[float], style: str) -> str:
        points = " ".join(f"{x(step)},{y(reward)}" for step, reward in enumerate(rewards, 1))
        return f'<polyline points="{points}" fill="none" {style}/>'

    parts = ["<title>Reward by step</title>", '<rect width="640" height="320" fill="white"/>']
    for level in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{left} {y(level)}H{right}" stroke="#ddd"/>')
        parts.append(f'<text x="{left - 8}" y="{y(level) + 4}" text-anchor="end">{level:g}</text>')
    for step in range(1, steps + 1, steps // 20 + 1):
        parts.append(f'<text x="{x(step)}" y="{bottom + 18}" text-anchor="middle">{step}</text>')
    parts.append(f'<text x="{(left + right) / 2}" y="{bottom + 36}" text-anchor="middle">step</text>')
    parts.append(f'<text transform="translate(14 {y(0.5)}) rotate(-90)" text-anchor="middle">mean reward</text>')
    for row, (mode, runs) in enumerate(curves.items()):
        stroke, height = f'stroke="{COLOURS[mode]}"', bottom - 52 + 18 * row
        thick = f'{stroke} stroke-width="2.5"' + (' stroke-dasharray="6 4"' if mode == "killed" else "")
        parts += [line(rewards, f'{stroke} opacity="0.3"') for rewards in runs]
        parts.append(line([fmean(step) for step in zip(*runs, strict=True)], thick))
        parts.append(f'<path d="M{right - 230} {height}h28" {thick}/>')
        parts.append(f'<text x="{right - 196}" y="{height + 4}">{mode}, mean of {len(runs)}</text>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 320" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/learning"), help="default: runs/learning")
    parser.add_argument("--svg", type=Path, help="default: learning.svg in the folder")
    parser.add_argument("--config", type=Path, default=DEMO)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--staleness", type=int, default=1, help="of the asynchronous runs")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    curves: dict[str, list[list[float]]] = {mode: [] for mode in COLOURS}
    for seed in range(options.seeds):
        for mode, runs in curves.items():
            settings = {"seed": seed, "train.steps": options.steps}
            settings["train.max_staleness"] = options.staleness if mode == "asynchronous" else 0
            settings["train.checkpoint_every"] = max(1, options.steps // 3) if mode == "killed" else options.steps
            runs.append(outcome(options.folder, mode, seed, options.config, settings)["rewards"])
        (options.svg or options.folder / "learning.svg").write_text(plot(curves))
    results, synchronous = Results(), fmean(map(final, curves["synchronous"]))
    for mode, runs in curves.items():
        finals, first = list(map(final, runs)), fmean(rewards[0] for rewards in runs)
        results.add(
            mode, fmean(finals), synchronous, "", gain=True, first=first, lowest=min(finals), highest=max(finals)
        )
    results.finish(options.json)


if __name__ == "__main__":
    main()

"""The time and memory that it takes to reopen a run after a million finished tasks, beside straw-queue.

Every task is submitted, leased, completed and trained on through the real coordinator and its SQLite journal, with a
version for each step. No pack is written, since a restart reads none. Each reopening is a fresh process with a warm
page cache. It is timed from before `import rollbook` until the coordinator has taken over and answered, and its memory
is the process's peak. So imports count; `without_imports` is the time that is left without them.

  stopped  after a clean stop
  killed   after a SIGKILL just before a snapshot was stored, which leaves the longest tail of the journal to be read

straw's imports count too. It is given a tenth as many tasks, as its memory grows with each.
"""

import asyncio
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bare_runs
from cycles import Straw
from results import Results, arguments

import rollbook
from rollbook.pipeline import snapshots
from rollbook.schemas.records import Cursor, GroupRef, Prompt, Result

STEP_GROUPS, LIVE_STEPS = 500, 4
REOPEN = """
import time
began = time.perf_counter()
import json, pathlib, sys
{imports}
imported = time.perf_counter()
{work}
ended = time.perf_counter()
peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
print(json.dumps([finished, ended - began, ended - imported, peak]))
"""
OURS = REOPEN.format(
    imports="import asyncio, rollbook, rollbook.run",
    work="""
async def reopen():
    async with rollbook.open(sys.argv[1]).queue() as queue:
        return (await queue.status()).fates["trained"]
finished = asyncio.run(reopen())
""",
)
STRAW = REOPEN.format(
    imports="import straw",
    work="""
store = straw.SharedFilesystemStore(sys.argv[1], "benchmark", online_gc=False)
queue = straw.Coordinator(store, exclusive_owner="benchmark", recover=True)
finished = queue.load_consumer_state("reader")["processed_cursor"]
""",
)


async def work(path: str, tasks: float) -> None:
    """Train until this many tasks are finished. A few steps' tasks are pending all the while."""
    async with rollbook.open(path).queue() as queue:
        await queue.join_trainer("trainer")
        submitted, step = (await queue.source("prompts")).count, (await queue.status()).step
        if not step:
            await queue.publish("trainer", bare_runs.version(0))
        while step * STEP_GROUPS < tasks:
            count = (step + 1 + LIVE_STEPS) * STEP_GROUPS - submitted
            prompts = [Prompt(os.urandom(64), origin=f"prompts.jsonl:{submitted + n}") for n in range(count)]
            submitted = (await queue.submit("prompts", submitted, prompts)).count
            leases, hash = await queue.lease("worker/0", str(step), STEP_GROUPS), os.urandom(16).hex()
            refs = [
                GroupRef(it.claim.task, f"packs/{hash}.arrow", hash, row, 2048, step) for row, it in enumerate(leases)
            ]
            assert all(
                await queue.complete([Result(it.claim.number, ref) for it, ref in zip(leases, refs, strict=True)])
            )
            assert await queue.batch("trainer", Cursor(step))
            await queue.publish("trainer", bare_runs.version(step := step + 1))


def work_until_killed(path: str) -> None:
    snapshots.write = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    asyncio.run(work(path, float("inf")))


def reopen(program: str, path: Path, tasks: int) -> list[float]:
    finished, *figures = json.loads(subprocess.check_output([sys.executable, "-c", program, path]))
    assert finished >= tasks, f"only {finished} of {tasks} tasks are finished"
    return figures


def reopen_copies(path: Path, tasks: int) -> list[float]:
    """The medians of three. Each has a copy of its own, since a clean stop leaves no tail."""
    found = []
    for _ in range(3):
        shutil.copytree(path, copy := path.with_name("copy"))
        os.sync()
        found.append(reopen(OURS, copy, tasks))
        shutil.rmtree(copy)
    return [statistics.median(figures) for figures in zip(*found, strict=True)]


def work_straw(path: Path, tasks: int) -> None:
    with Straw(path, tokens=1) as side:
        while side.cursor < tasks:
            side.submit(count := min(64, tasks - side.cursor))
            side.work("worker", count)
            side.consume(count)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--until-killed", metavar="RUN", help="go on with a run, and die before its next snapshot")
    options = parser.parse_args()
    if options.until_killed:
        work_until_killed(options.until_killed)
    with tempfile.TemporaryDirectory(prefix="recovery-") as scratch:
        with ProcessPoolExecutor(1) as other:
            peer = other.submit(work_straw, Path(scratch, "straw"), options.tasks // 10)
            run = bare_runs.make(Path(scratch, "run"), {"train.groups": STEP_GROUPS})
            asyncio.run(work(run.location, options.tasks))
            peer.result()
        ours = {"stopped": reopen_copies(run.path, options.tasks)}
        assert subprocess.call([sys.executable, __file__, "--until-killed", run.location]) == -signal.SIGKILL
        ours["killed"] = reopen_copies(run.path, options.tasks)
        peer_seconds, _, peer_peak = reopen(STRAW, Path(scratch, "straw"), options.tasks // 10)
    results, sizes = Results(), {"tasks": options.tasks, "peer_tasks": options.tasks // 10}
    for case, (seconds, without_imports, peak) in ours.items():
        results.add(f"{case}/time", seconds, peer_seconds, "s", without_imports=without_imports, **sizes)
        results.add(f"{case}/memory", peak, peer_peak, "MB", **sizes)
    results.finish(options.json)


if __name__ == "__main__":
    main()

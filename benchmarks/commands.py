"""Every command and documented Python call, on a small input and on one a hundred times larger.

`ours` is the large input's time and `peer` is a hundred times the small one's, so a ratio below 1 is worse than linear.
A command's time includes its start. A call's leaves out imports, since the quick ones are first made once untimed.
Daemons are timed until they are ready. `demo` and `drill` have one size, and are not here.

The small inputs are 1,000 prompts, 200 answers, 250,000 weights, a dump of 32 samples, a run of one step with 240
samples of 64 tokens and, for all that trains, one step of a tiny model.
"""

import asyncio
import http.client
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack, chdir, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import command_inputs as inputs
import polars as pl
from results import Results, arguments

import rollbook
from rollbook.schemas.records import Cursor

LARGE = 100
COMMAND = [sys.executable, "-P", "-m", "rollbook"]
QUERY = "SELECT step, avg(reward) AS reward FROM samples GROUP BY step ORDER BY step"
_READY_SECONDS = 120
# Only the calls are timed, and not what lies between them. Each one's result is sent back.
Cases = Generator[tuple[str, Callable[[], Any]], Any, None]


def command(line: str) -> None:
    done = subprocess.run([*COMMAND, *shlex.split(line)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert not done.returncode, f"rollbook {line}: {done.stderr}"


def commands(scale: int) -> Cases:
    shutil.copytree("filled", "run")
    for name, rest in {
        "prompts": "prompts.jsonl --json",
        "score": "answers.jsonl --reward math",
        "delta make": "old new delta",
        "delta apply": "old delta rebuilt",
        "import": "imported dumps",
        "status": "run",
        "audit": "run",
        "weights": "run saved",
        "sql": f"run '{QUERY}'",
        "export": "run all.parquet",
        "report": "run",
        "copy": "run copied",
        "fork": f"run forked --step {scale}",
        "rescore": "run --reward last_number",
        "gc": "run",
        "retry": "run",
        "scale": "run --workers 2",
    }.items():
        yield f"rollbook {name}", partial(command, f"{name} {rest}")


def training(scale: int) -> Cases:
    yield "rollbook create", partial(command, "create config.toml --run trained")
    yield "rollbook train", partial(command, "train --run trained")
    yield "rollbook replay", partial(command, "replay trained replayed")
    run = rollbook.create("py-trained", "config.toml")
    yield "run.train", partial(run.train, quiet=True)
    yield "run.replay", partial(run.replay, "py-replayed", quiet=True)
    rollbook.create("trained", settings={"train.steps": scale + 1})
    with ExitStack() as daemons:
        for role in ("serve", "produce", "rollout", "trainer", "engine"):
            yield f"rollbook {role}, until ready", partial(start, role, daemons)


def start(role: str, daemons: ExitStack) -> None:
    """The trainer says that it is ready before it has loaded its checkpoint, so its log is asked instead."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (log := Path(f"{role}.log")).open("wb") as output:
        process = subprocess.Popen([*COMMAND, role, "trained", f"--port={port}"], stderr=output)
    daemons.enter_context(process)
    daemons.callback(process.kill)
    deadline = time.monotonic() + _READY_SECONDS
    while not ("waiting for the batch" in log.read_text() if role == "trainer" else is_ready(port)):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


def is_ready(port: int) -> bool:
    with suppress(ConnectionError):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/ready")
        return connection.getresponse().status == 200
    return False


def reading(scale: int) -> Cases:
    yield "rollbook.open", partial(rollbook.open, "filled")
    run, tokens = rollbook.open("filled"), list(range(200)) * 5 * scale
    yield "run.status", run.status
    yield "run.audit", run.audit
    for table in (run.samples, run.tasks, run.steps, run.versions, run.evaluations):
        yield f"run.{table.__name__}", lambda table=table: table().collect()
    yield "run.task", partial(run.task, f"made:{inputs.DEAD}")
    yield "run.decode", partial(run.decode, tokens)
    yield "run.sql", lambda: run.sql(QUERY).collect()
    yield "run.export", partial(run.export, "py.parquet")
    yield "run.export, the best as chats", partial(run.export, "py.jsonl", best=True, chat=True)
    yield "run.report", partial(run.report, "py.html")
    yield "run.save_weights", partial(run.save_weights, "py-saved")
    yield "run.copy", partial(run.copy, "py-copied")
    yield "run.fork", partial(run.fork, "py-forked", scale)


def writing(scale: int) -> Cases:
    yield "rollbook.create", partial(rollbook.create, "py-created", "config.toml")
    yield "rollbook.import_slime", partial(rollbook.import_slime, "py-imported", "dumps")
    run = rollbook.open(shutil.copytree("filled", "py-run"))
    yield "run.read", lambda: sum(map(len, run.read("reader")))
    yield "run.rescore", partial(run.rescore, "last_number")
    yield "run.scores", lambda: run.scores("last_number").collect()
    yield "run.gc", run.gc
    yield "run.samples, after gc", lambda: run.samples().group_by("step").agg(pl.mean("reward")).collect()
    yield "run.task, after gc", partial(run.task, f"made:{inputs.DEAD}")
    yield "run.retry", run.retry
    yield "run.scale", partial(run.scale, workers=2)
    yield "run.submit", partial(run.submit, inputs.rows(inputs.SUBMITTED * scale))


def plain_queue(scale: int) -> Cases:
    """Each call takes all of the groups at once."""
    yield "rollbook.create_queue", partial(rollbook.create_queue, "py-queue")
    run, count = rollbook.open("py-queue"), inputs.GROUPS * scale
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        queue = yield "run.queue", partial(runner.run, stack.enter_async_context(run.queue()))
        yield "queue.submit", partial(runner.run, queue.submit("mine", 0, inputs.prompts(0, count)))
        leases = yield "queue.lease", partial(runner.run, queue.lease("w/1", "all", count))
        results = yield "run.write_pack", partial(run.write_pack, leases, [inputs.group(it, 0) for it in leases])
        yield "queue.complete", partial(runner.run, queue.complete(results))
        page = yield "queue.read", partial(runner.run, queue.read(Cursor(), count))
        groups = yield "run.read_groups", partial(run.read_groups, page.groups)
        yield "queue.save_cursor", partial(runner.run, queue.save_cursor("reader", page.cursor))
        runner.run(stack.aclose())
    assert len(groups) == count


def own_trainer(scale: int) -> Cases:
    def take(steps: Iterator[object]) -> None:
        assert sum(1 for _ in zip(range(scale), steps, strict=False)) == scale

    def publish(weights: dict, step: int) -> None:
        trainer.publish(weights, step)
        trainer.flush()

    with ExitStack() as stack:
        opening = rollbook.open(shutil.copytree("filled", "py-own")).trainer()
        trainer = yield "run.trainer", partial(stack.enter_context, opening)
        yield "trainer.batches", partial(take, trainer.batches())
        yield "trainer.dataset", partial(take, iter(trainer.dataset()))
    with rollbook.create("py-published", settings={"model": "../model"}).trainer() as trainer:
        yield "trainer.publish and flush", partial(publish, inputs.weights(scale, 0), 0)


def measure(cases: Callable[[int], Cases], folder: Path, scale: int) -> dict[str, float]:
    seconds, result = {}, None
    with chdir(folder), closing(cases(scale)) as calls:
        while True:
            try:
                name, call = calls.send(result)
            except StopIteration:
                return seconds
            began = time.perf_counter()
            result = call()
            seconds[name] = time.perf_counter() - began


def main() -> None:
    parts = {part.__name__: part for part in (reading, writing, plain_queue, own_trainer, commands, training)}
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (inputs.build(Path(scratch, f"{scale}"), scale) for scale in (1, LARGE))
        spare, results = shutil.copytree(small, Path(scratch, "spare")), Results()
        for part in (part for name, part in parts.items() if name in options.only):
            if part not in (commands, training):
                measure(part, spare, 1)
            first, second = measure(part, small, 1), measure(part, large, LARGE)
            for name, seconds in first.items():
                results.add(name, second[name], LARGE * seconds, "s", small=seconds)
    results.finish(options.json)


if __name__ == "__main__":
    main()

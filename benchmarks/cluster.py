"""How many groups a second one coordinator completes over HTTP with 10,000 leases in flight.

The coordinator is `rollbook serve`. A producer, a trainer and a hundred workers drive it from one other process. The
engines are simulated: they finish at once, and no pack is written, since samples never pass through the coordinator.
Each group is submitted, leased, kept alive, completed and batched. The peer is the bare log, appending one group's
events as one record, with no state, no HTTP and no group commit.
"""

import asyncio
import os
import secrets
import sys
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path

import bare_runs
import psutil
from msgspec import msgpack
from results import Results, arguments

from rollbook import connections
from rollbook.infra.hosts import free_ports
from rollbook.infra.kafka import brokers
from rollbook.infra.processes import Child, module
from rollbook.infra.tasks import race
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.schemas import events
from rollbook.schemas.records import Claim, Cursor, GroupRef, Prompt, Result

WORKERS, HELD, STEP_GROUPS = 100, 116, 512  # a worker has at least 100 leases at any moment
WARM_SECONDS = 3.0
HEARTBEAT_SECONDS = 7.5


def prompt() -> Prompt:
    """100 tokens and 300 characters, none of them shared with another."""
    return Prompt(os.urandom(400), f'"{secrets.token_hex(150)}"', "42", origin="prompts.jsonl:12345")


def result(claim: Claim, step: int) -> Result:
    return Result(
        claim.number, GroupRef(claim.task, f"packs/{secrets.token_hex(12)}.arrow", secrets.token_hex(16), 0, 8192, step)
    )


async def producer(queue: Queue) -> None:
    count = 0
    while True:
        if wanted := min(1024, await queue.demand(wait=5)):
            count = (await queue.submit("prompts", count, [prompt() for _ in range(wanted)], "", 5)).count


async def trainer(queue: Queue) -> None:
    await queue.join_trainer("t")
    await queue.publish("t", bare_runs.version(0))
    cursor = Cursor()
    while True:
        if batch := await queue.batch("t", cursor, 5):
            cursor = batch.cursor
            await queue.publish("t", bare_runs.version(batch.step))


async def worker(queue: Queue, name: str, together: int) -> None:
    held, heard = deque(), time.monotonic()
    while True:
        while len(held) < HELD:
            held += await queue.lease(name, secrets.token_hex(8), HELD - len(held), 5)
        finished = [held.popleft() for _ in range(together)]
        assert all(await queue.complete([result(lease.claim, lease.version) for lease in finished]))
        if time.monotonic() - heard > HEARTBEAT_SECONDS:
            heard = time.monotonic()
            assert not await queue.heartbeat([(lease.claim, int(heard)) for lease in held])


async def drive(folder: RunFolder, server: psutil.Process, together: int, seconds: float) -> dict[str, float]:
    figures = {}

    async def measure() -> None:
        while (await queue.status()).fates["leased"] < 10_000:
            await asyncio.sleep(0.2)
        await asyncio.sleep(WARM_SECONDS)
        seen, began, used = [await queue.status()], time.monotonic(), sum(server.cpu_times()[:2])
        while time.monotonic() - began < seconds:
            await asyncio.sleep(0.25)
            seen.append(await queue.status())
        took = time.monotonic() - began
        figures["rate"] = (seen[-1].accepted - seen[0].accepted) / took
        figures["fewest_leases"] = min(status.fates["leased"] for status in seen)
        figures["coordinator_cores"] = (sum(server.cpu_times()[:2]) - used) / took

    async with connections.queue(folder, 60) as queue:
        workers = (worker(queue, f"worker-{number}/0", together) for number in range(WORKERS))
        await race(measure(), producer(queue), trainer(queue), *workers)
    return figures


def bare_rate(folder: RunFolder, seconds: float) -> float:
    claim = Claim("prompts:12345", 12345)
    record = msgpack.encode(
        [
            events.Submitted("prompts", 12345, [prompt()], ""),
            events.Leased("worker-1/0", secrets.token_hex(8), [claim]),
            events.Accepted(12345, done := result(claim, 0)),
            events.Batched(1, [done.group]),
        ]
    )
    with folder.log(write=True) as log:
        first, began = log.append(record), time.monotonic()
        while time.monotonic() - began < seconds:
            last = log.append(record)
        return (last - first) / (time.monotonic() - began)


def compare(results: Results, name: str, scratch: Path, settings: dict, seconds: float) -> None:
    settings |= {"train.groups": STEP_GROUPS, "train.max_staleness": 40, "train.drop_stale": False}
    for together in (16, 4, 1):
        folder = bare_runs.make(scratch / f"{name}-{together}", settings)
        with (scratch / "serve.log").open("ab") as output:
            server = Child(module("rollbook", "serve", folder.location), output=output)
        try:
            figures = asyncio.run(drive(folder, psutil.Process(server.pid), together, seconds))
        finally:
            server.stop(10)
        bare = bare_rate(bare_runs.make(scratch / f"{name}-{together}-bare", settings), seconds / 3)
        results.add(name if together == 16 else f"{name}/{together} a call", figures.pop("rate"), bare, "/s", **figures)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--only", choices=["sqlite", "kafka"])
    options = parser.parse_args()
    if options.only != "sqlite" and any(it.isup for name, it in psutil.net_if_stats().items() if name != "lo"):
        brokers.fetch()
        os.execv(loopback := Path(__file__).parents[1] / "tests/loopback", [loopback, sys.executable, *sys.argv])
    results = Results()
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "kafka":
            compare(results, "sqlite", Path(scratch), {}, options.seconds)
        if options.only != "sqlite":
            with closing(brokers.Brokers(Path(scratch, "brokers"), free_ports(3))) as cluster:
                cluster.start()
                compare(results, "kafka", Path(scratch), {"kafka.brokers": cluster.addresses}, options.seconds)
    results.finish(options.json)


if __name__ == "__main__":
    main()

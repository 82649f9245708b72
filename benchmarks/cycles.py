"""The cycle that queue_cycle.py times, written once for Rollbook and once for straw-queue, over the same data."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import straw
from msgspec import msgpack

import rollbook
from rollbook.infra.processes import Child, module
from rollbook.infra.tasks import race
from rollbook.schemas.records import Cursor, Prompt
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan

SAMPLES, PROMPT_TOKENS, VOCABULARY = 8, 64, 151_936


class Timer:
    """Counts the groups that finish the cycle. The first quarter of the time only warms up."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.groups, self.total = seconds, 0, 0
        self.warm = self.began = self.ended = 0.0

    def goes_on(self, finished: int) -> bool:
        self.ended, self.total = time.time(), self.total + finished
        self.warm = self.warm or self.ended + self.seconds / 4
        if not self.began:
            self.began = self.ended if self.ended >= self.warm else 0.0
            return True
        self.groups += finished
        return self.ended - self.began < self.seconds * 3 / 4

    @property
    def rate(self) -> float:
        return self.groups / (self.ended - self.began)


class Data:
    def __init__(self, tokens: int) -> None:
        random = np.random.default_rng(0)
        self.prompt = random.integers(VOCABULARY, size=PROMPT_TOKENS, dtype=np.int32)
        self.tokens = random.integers(VOCABULARY, size=(SAMPLES, tokens), dtype=np.int32)
        self.logprobs = -random.standard_exponential((SAMPLES, tokens), np.float32)
        self.rewards = random.random(SAMPLES).tolist()

    def check(self, tokens, logprobs, rewards) -> None:
        assert np.array_equal(tokens, self.tokens) and np.array_equal(logprobs, self.logprobs)
        assert rewards == self.rewards


class Ours:
    def __init__(self, run, queue, tokens: int) -> None:
        self.run, self.queue, self.data = run, queue, (data := Data(tokens))
        spans = [VersionSpan(0, 0, tokens)], [MaskSpan(True, tokens)]
        self.samples = [
            Sample(index, index, data.tokens[index], data.logprobs[index], *spans, "length", data.rewards[index])
            for index in range(SAMPLES)
        ]
        self.submitted, self.cursor, self.requests = 0, Cursor(), itertools.count()

    async def submit(self, count: int) -> None:
        prompts = [Prompt(self.data.prompt.tobytes()) for _ in range(count)]
        self.submitted = (await self.queue.submit("prompts", self.submitted, prompts)).count

    async def lease(self, worker: str, count: int, wait: float = 0) -> list:
        return await self.queue.lease(worker, str(next(self.requests)), count, wait)

    def publish(self, leases: list) -> list:
        groups = [Group(it.claim.task, np.frombuffer(it.prompt.packed_tokens, np.int32), self.samples) for it in leases]
        return self.run.write_pack(leases, groups)

    async def complete(self, results: list) -> None:
        assert all(await self.queue.complete(results))

    async def consume(self, count: int, wait: float = 0) -> int:
        page = await self.queue.read(self.cursor, count, wait)
        self.received, self.cursor = self.run.read_groups(page.groups), page.cursor
        await self.queue.save_cursor("reader", self.cursor)
        return len(self.received)

    def check(self) -> None:
        self.data.check(
            *map(list, zip(*((it.tokens, it.logprobs, it.reward) for it in self.received[-1].samples), strict=True))
        )

    @classmethod
    async def alone(cls, path: Path, tokens: int, batch: int, timer: Timer) -> None:
        await cls._in_batches(rollbook.create_queue(path), tokens, batch, timer)

    @classmethod
    async def served(cls, path: Path, tokens: int, batch: int, timer: Timer) -> None:
        run = rollbook.create_queue(path)
        with (path.parent / "serve.log").open("wb") as output:
            server = Child(module("rollbook", "serve", str(path)), output=output)
        try:
            while not run.status().live:
                assert server.exit_code() is None, Path(output.name).read_text()
                await asyncio.sleep(0.1)
            await cls._in_batches(run, tokens, batch, timer)
        finally:
            server.stop(10)

    @classmethod
    async def _in_batches(cls, run, tokens: int, batch: int, timer: Timer) -> None:
        async with run.queue() as queue:
            side, going = cls(run, queue, tokens), True
            while going:
                await side.submit(batch)
                await side.complete(side.publish(await side.lease("worker/0", batch)))
                going = timer.goes_on(await side.consume(batch))
            assert side.cursor.count == side.submitted == timer.total
            side.check()

    @classmethod
    async def crowd(cls, path: Path, tokens: int, workers: int, timer: Timer) -> None:
        async def work(name: str) -> None:
            if leases := await side.lease(name, 1, wait=1):
                await side.complete(await asyncio.to_thread(side.publish, leases))

        async with (run := rollbook.create_queue(path)).queue() as queue:
            side = cls(run, queue, tokens)
            await _crowd(workers, timer, side.submit, work, lambda count: side.consume(count, wait=10))
            side.check()


class Straw:
    """At its best tuning: no RPC, no online collection, the prompt in the task's metadata, one raw record for each
    group, one read session for each batch and one consumer state for all time. It cannot complete tasks in batches.
    """

    def __init__(self, path: Path, tokens: int) -> None:
        self._open = partial(straw.SharedFilesystemStore, str(path), "benchmark", online_gc=False)
        self.store, self.writers = self._open(), {}  # a store takes one write at a time, so each worker has its own
        self.queue = straw.Coordinator(self.store, exclusive_owner="benchmark")
        self.token = self.queue.open_consumer("reader", exclusive_owner="benchmark")
        self.state = self.store.publish([straw.Record("state", b"{}", "json.v1")], submission_id="state")
        self.data = Data(tokens)
        self.facts = [[[(0, 0, tokens)], [(True, tokens)], "length", reward] for reward in self.data.rewards]
        self.submitted = self.cursor = 0

    def __enter__(self) -> "Straw":
        return self

    def __exit__(self, *error: object) -> None:
        self.queue.close()
        for store in (self.store, *self.writers.values()):
            store.close()

    def submit(self, count: int) -> None:
        numbers = range(self.submitted, self.submitted + count)
        tasks = [straw.TaskSpec(f"t{n}", metadata={"prompt": self.data.prompt.tobytes().hex()}) for n in numbers]
        self.queue.submit_tasks(f"submit-{self.submitted}", tasks)
        self.submitted += count

    def work(self, worker: str, count: int = 1) -> None:
        leases = [assignment.lease for assignment in self.queue.acquire(worker, count).assignments]
        if not leases:
            time.sleep(0.01)
            return
        store = self.writers[worker] = self.writers.get(worker) or self._open()
        refs = store.publish_many(list(map(self._publication, leases)), submission_id=leases[0].task_id)
        for lease, ref in zip(leases, refs, strict=True):
            self.queue.complete_task(lease, submission_id=lease.task_id, result_ref=ref, result_digest=ref.digest)

    def _publication(self, lease) -> straw.Publication:
        payload = b"".join([self.data.tokens, self.data.logprobs, self.data.prompt, msgpack.encode(self.facts)])
        owner = {"task_id": lease.task_id, "attempt_id": lease.attempt_id}
        return straw.Publication((straw.Record(lease.task_id, payload, metadata=owner),))

    def consume(self, count: int) -> int:
        while not (page := self.queue.read_commits(self.cursor, count)).commits:
            time.sleep(0.01)
        with self.store.read_session() as session:
            self.received = [self._decode(*session.read(commit.result_ref)) for commit in page.commits]
        self.cursor = page.cursor
        self.queue.save_consumer_state(
            "reader",
            token=self.token,
            request_id=f"cursor-{self.cursor}",
            state_ref=self.state,
            fetch_cursor=self.cursor,
            processed_cursor=self.cursor,
        )
        return len(self.received)

    def _decode(self, record: straw.Record) -> tuple:
        payload, shape, size = memoryview(record.payload), self.data.tokens.shape, self.data.tokens.nbytes
        rewards = [sample[-1] for sample in msgpack.decode(payload[2 * size + self.data.prompt.nbytes :])]
        return np.ndarray(shape, np.int32, payload), np.ndarray(shape, np.float32, payload, size), rewards

    @classmethod
    async def alone(cls, path: Path, tokens: int, batch: int, timer: Timer) -> None:
        with cls(path, tokens) as side:
            going = True
            while going:
                side.submit(batch)
                side.work("worker", batch)
                going = timer.goes_on(side.consume(batch))
            assert side.cursor == side.submitted == timer.total
            side.data.check(*side.received[-1])

    @classmethod
    async def crowd(cls, path: Path, tokens: int, workers: int, timer: Timer) -> None:
        with cls(path, tokens) as side:
            calls = (side.submit, side.work, side.consume)
            await _crowd(workers, timer, *(partial(asyncio.to_thread, call) for call in calls))
            await asyncio.get_running_loop().shutdown_default_executor()
            side.data.check(*side.received[-1])


async def _crowd(
    workers: int,
    timer: Timer,
    submit: Callable[[int], Awaitable[None]],
    work: Callable[[str], Awaitable[None]],
    consume: Callable[[int], Awaitable[int]],
) -> None:
    """The workers, a producer that keeps ahead of them and a reader. Each may block a thread of its own."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(workers + 2))
    ahead = 0

    async def producer() -> None:
        nonlocal ahead
        while True:
            if ahead < 12 * workers:
                ahead += 4 * workers
                await submit(4 * workers)
            await asyncio.sleep(0.01)

    async def worker(name: str) -> None:
        while True:
            await work(name)

    async def reader() -> None:
        nonlocal ahead
        while timer.goes_on(count := await consume(4 * workers)):
            ahead -= count

    await race(reader(), producer(), *(worker(f"worker-{number}/0") for number in range(workers)))


SIDES = {"ours": Ours, "straw": Straw}

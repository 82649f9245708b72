"""The rollout worker. Each task that it leases is completed or given back, and its tokens are saved either way."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollbook.consumers.engines.engine import Engine
from rollbook.consumers.rewards.pool import Scorer
from rollbook.consumers.rewards.selection import FilterError, Selector
from rollbook.consumers.rollout.generation import Generator, OutageError, TaskError
from rollbook.consumers.rollout.outbox import Outbox
from rollbook.consumers.rollout.replies import Replies
from rollbook.consumers.rollout.work import Assignment, Work
from rollbook.infra.store import Store
from rollbook.infra.tasks import race
from rollbook.pipeline import packs
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.episodes import with_reward_stage
from rollbook.schemas.errors import DamagedError, UnavailableError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Claim, Lease, Sampling
from rollbook.schemas.samples import Group

_POLL_SECONDS = 5.0
_PROBE_SECONDS = 0.2
logger = logging.getLogger(__name__)


class _Job(Struct, eq=False):
    lease: Lease
    work: Work | None = None  # while it has something to lose
    progress: int = 0
    waiting: str | None = None  # why its reward cannot be had just now
    task: asyncio.Task[None] | None = None

    def advance(self) -> None:
        self.progress += 1


class Worker:
    def __init__(
        self,
        reporter: Reporter,
        manifest: Manifest,
        queue: Queue,
        store: Store,
        engine: Engine,
        scorer: Scorer,
        decode: Callable[[list[int]], str],
        selector: Selector | None = None,
        episodes: Callable[[Assignment], Work] | None = None,
    ) -> None:
        self._id = f"{reporter.report.role}/{secrets.token_hex(4)}"
        self._reporter, self._queue, self._store, self._scorer = reporter, queue, store, scorer
        self._selector, self._begin = selector, episodes or partial(Replies, decode)
        self._config, self._seed = manifest.config.rollout, manifest.config.seed
        self._heartbeat_seconds = min(manifest.config.queue.lease_seconds, manifest.config.queue.progress_seconds) / 4
        self._generator = Generator(engine, self._config, manifest.model.stop_tokens, self._complain)
        self._outbox = Outbox(queue, store)
        self._jobs: dict[Claim, _Job] = {}
        self._job_ended = asyncio.Event()
        self._outage: str | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Work until `stop` is set, or raise `UnavailableError` once an outage has lasted too long."""
        await self._queue.join_worker(self._id)
        await race(self._work(stop), self._outbox.run(), self._heartbeats())

    async def _work(self, stop: asyncio.Event) -> None:
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._given_up: asyncio.Future[UnavailableError] = asyncio.get_running_loop().create_future()
        try:
            await race(stop.wait(), self._lease(), self._save_often(), self._crash, self._given_up)
        finally:
            jobs = list(self._jobs.values())
            tasks = [job.task for job in jobs if job.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self._outbox.finished.drain()
        await self._give_back(jobs, "its worker was stopped", failed=False)
        if not self._given_up.cancelled():
            raise self._given_up.result()

    async def _lease(self) -> None:
        self._reporter.say("waiting for the first weights")
        while not (versions := await self._queue.versions(wait=_POLL_SECONDS)):
            pass
        await self._await_engine(versions[-1].id)
        while True:
            self._job_ended.clear()
            room = self._config.concurrency - len(self._jobs)
            if self._outage and not self._jobs:
                await self._await_engine((await self._queue.versions())[-1].id)
            elif self._outage or room <= 0:
                await self._job_ended.wait()
            else:
                self._start(await self._queue.lease(self._id, secrets.token_hex(8), room, self._poll_seconds()))

    def _poll_seconds(self) -> float:
        return _PROBE_SECONDS if self._jobs else _POLL_SECONDS  # a running job may find an outage, or free a place

    async def _await_engine(self, version: int) -> None:
        deadline = time.monotonic() + self._config.outage_seconds
        self._reporter.say("waiting for the engine", self._outage)
        while error := await self._generator.probe(version):
            if time.monotonic() > deadline:
                raise UnavailableError(f"no engine has worked for {self._config.outage_seconds:g} s: {error}")
            self._reporter.say("waiting for the engine", error)
            await asyncio.sleep(_PROBE_SECONDS)
        self._outage = None
        self._reporter.say("generating")

    def _start(self, leases: list[Lease]) -> None:
        for lease in leases:
            job = self._jobs[lease.claim] = _Job(lease)
            job.task = self._spawn(self._roll_out(job), lease.claim)

    def _spawn(self, work: Coroutine[Any, Any, None], claim: Claim) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            del self._jobs[claim]
            self._job_ended.set()
            if not task.cancelled() and (error := task.exception()) and not self._crash.done():
                self._crash.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        return task

    async def _roll_out(self, job: _Job) -> None:
        lease = job.lease
        job.work = self._begin(await self._assignment(job))
        try:
            if self._outage:
                raise OutageError(self._outage)
            started = time.monotonic()
            group = await job.work.finish()
            generated = time.monotonic()
            group, filtered = await self._judge(job, group)
        except OutageError as error:
            self._outage = str(error)
            await self._give_back([job], f"the engine was down: {error}", failed=False)
        except (TaskError, FilterError) as error:
            self._complain(f"task {lease.claim.task}: {error}")
            await self._give_back([job], str(error), failed=True)
        except UnavailableError as error:
            if not self._given_up.done():
                self._given_up.set_result(error)
            await asyncio.Future()  # `_work` cancels this job, and gives it back with the rest
        else:
            group = replace(group, generate_seconds=generated - started, reward_seconds=time.monotonic() - generated)
            job.work = None
            await self._outbox.finished.post((lease.claim, with_reward_stage(group), filtered)).wait()
            self._carry_on(group)

    async def _judge(self, job: _Job, group: Group) -> tuple[Group, str | None]:
        """The scored group, and why it is not to be trained on, if it is not."""
        prompt = job.lease.prompt

        def watch(outage: str | None) -> None:
            job.advance()  # the wait for a service has a deadline of its own
            if outage:
                job.waiting = outage
                self._reporter.say("waiting for the reward service", outage)

        measured, filtered = prompt.evaluation is not None, None
        try:
            limit = None if measured else (prompt.sampling or self._config).max_new_tokens
            group = await self._scorer.score(group, limit, watch)
            if self._selector and not measured:
                group, filtered = await self._selector.select(group, watch)
        finally:
            job.waiting = None
        if all(sample.reward is None for sample in group.samples):
            raise TaskError(f"no sample has a reward: {group.samples[0].error}")
        return group, filtered

    def _carry_on(self, group: Group) -> None:
        """Report what is wrong now that this group is done, which may be nothing."""
        failed = [sample.error for sample in group.samples if sample.error]
        if failed:
            logger.warning("task %s: %d of its samples have no reward: %s", group.task, len(failed), failed[0])
        if not self._outage and not any(job.waiting for job in self._jobs.values()):
            self._reporter.say("generating", f"a sample has no reward: {failed[0]}" if failed else None)

    async def _assignment(self, job: _Job) -> Assignment:
        lease, config, saved = job.lease, self._config, []
        usual = Sampling(config.samples, config.max_new_tokens, config.temperature, config.top_p)
        if lease.partial:
            try:
                saved = await asyncio.to_thread(packs.read, self._store, lease.partial)
            except DamagedError as error:
                logger.warning("task %s starts again: %s", lease.claim.task, error)
        sampling, save = lease.prompt.sampling or usual, partial(self._save, [job])
        return Assignment(lease, sampling, self._seed, saved, self._generator, job.advance, save)

    async def _give_back(self, jobs: list[_Job], reason: str, *, failed: bool) -> None:
        await self._save(jobs).wait()
        if jobs:
            await self._queue.release([job.lease.claim for job in jobs], reason, failed)

    def _save(self, jobs: list[_Job]) -> asyncio.Event:
        return self._outbox.unfinished.post(*((job.lease.claim, job.work) for job in jobs if job.work))

    async def _save_often(self) -> None:
        while True:
            await asyncio.sleep(self._config.save_seconds)
            await self._save(list(self._jobs.values())).wait()

    async def _heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat_seconds)
            for claim in await self._queue.heartbeat([(claim, job.progress) for claim, job in self._jobs.items()]):
                if (job := self._jobs.get(claim)) and job.task:
                    job.task.cancel()

    def _complain(self, error: str) -> None:
        self._reporter.say(self._reporter.report.doing, error)

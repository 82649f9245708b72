"""The drill's roles. The coordinator, the worker, versions and checkpoints are the real ones; the model is made up."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from msgspec.structs import replace

from rollbook import connections
from rollbook.consumers.engines.engine import Piece, Request
from rollbook.consumers.engines.service import Outlet, Service
from rollbook.consumers.rollout.worker import Worker
from rollbook.daemon import Daemon
from rollbook.drill import witness
from rollbook.drill.witness import Witness
from rollbook.infra.tasks import race
from rollbook.pipeline import checkpoints, packs
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights import chain
from rollbook.pipeline.weights.tensors import Weights
from rollbook.producers.producer import FILE_SOURCE, hand_in
from rollbook.roles import coordinator
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import Cursor, Prompt, Receipt, Result, pack_tokens
from rollbook.schemas.samples import Group

VOCABULARY = 50_000
_POLL_SECONDS = 1.0
_PIECE_TOKENS, _PIECE_SECONDS = 8, 0.03


def run(daemon: Daemon, seen: Witness) -> None:
    """Be the role that the daemon's name begins with."""
    role = daemon.name.partition("-")[0]
    if role == "coordinator":
        return coordinator.run(daemon)

    async def work(stop: asyncio.Event) -> None:
        engine = _Engine(daemon.manifest.model) if role == "engine" else None
        async with daemon.joined(stop.is_set, engine) as (queue, reporter):
            works: dict[str, Callable[[], Awaitable[None]]] = {
                "producer": lambda: _produce(queue),
                "worker": lambda: _roll_out(daemon, cast(Queue, _Witnessed(queue, seen)), reporter, stop),
                "trainer": lambda: _train(daemon, queue, seen),
            }
            await (engine.follow(daemon, queue) if engine else works[role]())

    with daemon.folder.claim(daemon.name):
        return daemon.run(work)


def _tokens(seed: int, start: int, stop: int) -> list[int]:
    return [(seed + 7919 * position) % VOCABULARY for position in range(start, stop)]


class _Engine(Service):
    async def follow(self, daemon: Daemon, queue: Queue) -> None:
        follower = chain.Follower(daemon.folder.store)
        while True:
            if versions := await queue.versions(self.version.id if self.version else -1, _POLL_SECONDS):
                await asyncio.to_thread(follower.advance, versions)
                self.serve(versions[-1])

    @contextmanager
    def _running(self, request: Request, outlet: Outlet) -> Iterator[None]:
        task = asyncio.create_task(self._generate(request, outlet))
        try:
            yield
        finally:
            task.cancel()

    async def _generate(self, request: Request, outlet: Outlet) -> None:
        for made in range(0, max(draw.max_new_tokens for draw in request.draws), _PIECE_TOKENS):
            await asyncio.sleep(_PIECE_SECONDS)
            assert self.version
            for draw in request.draws:
                start, end = len(draw.tokens) + made, len(draw.tokens) + draw.max_new_tokens
                if tokens := _tokens(draw.seed, start, min(start + _PIECE_TOKENS, end)):
                    piece = Piece(draw.index, tokens, [-1.0] * len(tokens), self.version.id, self.version.step)
                    outlet.put_nowait(replace(piece, finish_reason="length") if start + len(tokens) == end else piece)


class _Scorer:
    async def score(self, group: Group, *_: Any) -> Group:
        return replace(group, samples=[replace(it, reward=float(it.tokens[0] % 2)) for it in group.samples])


class _Witnessed:
    def __init__(self, queue: Queue, seen: Witness) -> None:
        self._queue, self._seen = queue, seen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    async def complete(self, results: list[Result]) -> list[Receipt | None]:
        receipts = await self._queue.complete(results)
        for result, receipt in zip(results, receipts, strict=True):
            if receipt:
                self._seen.note(witness.accepted(result.group.task, result.lease))
        return receipts


async def _produce(queue: Queue) -> None:
    count = (await queue.source(FILE_SOURCE)).count
    while True:
        wanted = await queue.demand(wait=_POLL_SECONDS)
        prompts = [(Prompt(pack_tokens(_tokens(count + number, 0, 16))), "") for number in range(wanted)]
        count = await hand_in(queue, FILE_SOURCE, count, prompts)


async def _roll_out(daemon: Daemon, queue: Queue, reporter: Reporter, stop: asyncio.Event) -> None:
    engines = connections.engines(daemon.folder, queue)
    worker = Worker(reporter, daemon.manifest, queue, daemon.folder.store, engines, _Scorer(), lambda tokens: "")
    await race(worker.run(stop), engines.run())


async def _train(daemon: Daemon, queue: Queue, seen: Witness) -> None:
    store, config, name = daemon.folder.store, daemon.config, secrets.token_hex(8)
    await queue.join_trainer(name)
    writer = chain.Writer(store, config.weights, await queue.versions())

    async def publish(weights: Weights, step: int) -> None:
        if step >= (writer.newest.step if writer.newest else 0) and (version := writer.write(weights, step)):
            await queue.publish(name, version)
            seen.note(witness.published(version))
            writer.retire()

    weights, cursor = checkpoints.newest(store) or (witness.first_weights(), Cursor())
    await publish(weights, cursor.count)
    while True:
        if batch := await queue.batch(name, cursor, _POLL_SECONDS):
            groups = packs.read(store, batch.groups)
            for group in groups:
                if any(
                    it.tokens.tolist() != _tokens(it.seed, 0, config.rollout.max_new_tokens) for it in group.samples
                ):
                    raise DamagedError(f"task {group.task} does not hold the tokens that were sampled")
            weights, cursor = witness.learn(weights, batch.step, [group.task for group in groups]), batch.cursor
            await publish(weights, batch.step)
            if batch.step % config.train.checkpoint_every == 0:
                checkpoints.write(store, weights, cursor, config.train.keep_checkpoints)

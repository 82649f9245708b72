"""SIMULATED: how busy asynchronous training keeps the engines when lengths have a long tail.

The coordinator, its journal, the workers, their packs and partials, and the pool of engines are the real ones. The
engines' and the trainer's work is a wait, on a virtual clock. Files, rewards and the network take no time.

An engine has a fixed number of slots, and a sample holds one until it ends. For each new version the engine stops,
and then prefills its running samples again. `busy` is the share of slot time in which an engine was computing for
the slot's sample, and `decoding` leaves out all prefills. Throughput is trained tokens a second. All are taken from
the end of the warm-up to the end of the last step, of a run that would have gone on. The peer is synchronous mode.
"""

import asyncio
import math
import random
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import bare_runs
import msgspec
import virtual_time
from results import Results, arguments

from rollbook.consumers.engines.engine import Piece, Request
from rollbook.consumers.engines.pool import Pool
from rollbook.consumers.engines.service import Outlet, Service
from rollbook.consumers.rollout.worker import Worker
from rollbook.infra.tasks import race
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Cursor, Prompt, Version, pack_tokens
from rollbook.schemas.samples import Group

_DAY = 86_400
_STRIDE = 32  # tokens that an engine makes between two looks at its queue
_PIECE = 1024  # tokens that it sends at once, to keep the simulation quick


def option(default: float, meaning: str):
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Setup:
    engines: int = option(4, "engines")
    slots: int = option(64, "samples that each runs at once")
    token_seconds: float = option(0.025, "for each token of a running sample")
    prefill_rate: float = option(20_000, "tokens a second on one engine, which makes none meanwhile")
    pause_seconds: float = option(0.5, "that an engine stops for, to take a version")
    prompt_tokens: int = option(200, "in each prompt")
    median_tokens: int = option(2000, "of a sample's length, which is log-normal")
    prompt_sigma: float = option(0.7, "the spread of the log of length between prompts")
    sample_sigma: float = option(0.5, "and between the samples of one")
    max_new_tokens: int = option(16_384, "rollout.max_new_tokens")
    samples: int = option(8, "rollout.samples")
    groups: int = option(64, "train.groups")
    max_staleness: int = option(4, "train.max_staleness")
    workers: int = option(2, "rollout.workers")
    concurrency: int = option(64, "rollout.concurrency")
    save_seconds: float = option(60, "rollout.save_seconds")
    train_rate: float = option(20_000, "tokens a second, the prompts' included, on the trainer's own devices")
    publish_seconds: float = option(5, "from the end of a step until the engines have its version")
    warm_up: int = option(5, "steps that are not counted")
    steps: int = option(20, "steps that are")
    seed: int = option(0, "of the lengths")

    def length(self, prompt: int, index: int) -> int:
        own = random.Random(f"{self.seed}/{prompt}/{index}").gauss(0, self.sample_sigma)
        shared = random.Random(f"{self.seed}/{prompt}").gauss(0, self.prompt_sigma)
        return min(self.max_new_tokens, math.ceil(self.median_tokens * math.exp(shared + own)))


@dataclass(eq=False)
class Running:
    outlet: Outlet
    index: int
    prompt: int
    has: int
    left: int
    unsent: int = 0


class SimulatedEngine(Service):
    def __init__(self, setup: Setup, facts: ModelFacts) -> None:
        super().__init__(facts)
        self._setup, self._waiting, self._slots = setup, deque(), []
        self._newest: Version | None = None
        self.prefilling = self.decoding = 0.0  # slot seconds

    def offer(self, version: Version) -> None:
        self._newest = version
        self._notify()

    @contextmanager
    def _running(self, request: Request, outlet: Outlet) -> Iterator[None]:
        for draw in request.draws:
            left = min(draw.max_new_tokens, self._setup.length(request.prompt[0], draw.index) - len(draw.tokens))
            self._waiting.append(Running(outlet, draw.index, request.prompt[0], len(draw.tokens), left))
        self._notify()
        yield

    async def run(self) -> None:
        setup = self._setup
        while True:
            await self._until(lambda: self._waiting or self._slots or self._newest is not self.version)
            cold = []
            if self._newest is not self.version:
                self._send(self._slots)
                await asyncio.sleep(setup.pause_seconds)
                self.serve(self._newest)
                cold += self._slots
            while self._waiting and len(self._slots) < setup.slots:
                self._slots.append(joining := self._waiting.popleft())
                cold.append(joining)
            if cold:
                tokens = len({it.prompt for it in cold}) * setup.prompt_tokens + sum(it.has for it in cold)
                self.prefilling += await self._compute(tokens / setup.prefill_rate)
            if self._slots:
                await self._decode(min(_STRIDE, *(it.left for it in self._slots)))

    async def _decode(self, count: int) -> None:
        self.decoding += await self._compute(count * self._setup.token_seconds)
        for it in self._slots:
            it.has, it.left, it.unsent = it.has + count, it.left - count, it.unsent + count
        self._send([it for it in self._slots if not it.left or it.unsent >= _PIECE])
        self._slots = [it for it in self._slots if it.left]

    def _send(self, samples: list[Running]) -> None:
        for it in samples:
            count, it.unsent, version, ending = it.unsent, 0, self.version, None if it.left else "stop"
            it.outlet.put_nowait(Piece(it.index, [1] * count, [-0.5] * count, version.id, version.step, ending))

    async def _compute(self, seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds * len(self._slots)


class Scorer:
    async def score(self, group: Group, *_: object) -> Group:
        samples = [msgspec.structs.replace(sample, reward=1.0) for sample in group.samples]
        return msgspec.structs.replace(group, samples=samples)


async def produce(queue: Queue, setup: Setup) -> None:
    """A prompt's tokens are its number."""
    count = 0
    while True:
        numbers = range(count + 1, count + 1 + await queue.demand(wait=60))
        prompts = [Prompt(pack_tokens([number] * setup.prompt_tokens)) for number in numbers]
        count = (await queue.submit("prompts", count, prompts)).count


async def follow(queue: Queue, engines: list[SimulatedEngine]) -> None:
    newest = -1
    while True:
        for version in (await queue.versions(newest, 60))[-1:]:
            newest = version.id
            for engine in engines:
                engine.offer(version)


async def train(queue: Queue, setup: Setup, engines: list[SimulatedEngine]) -> dict[str, float]:
    async def publish(step: int) -> None:
        await asyncio.sleep(setup.publish_seconds)
        await queue.publish("trainer", bare_runs.version(step))

    def meters() -> tuple[float, float, float]:
        now = asyncio.get_running_loop().time()
        return now, sum(it.prefilling for it in engines), sum(it.decoding for it in engines)

    await queue.join_trainer("trainer")
    publishing, cursor, tokens, lags, start = asyncio.create_task(publish(0)), Cursor(), 0, [], meters()
    while cursor.count < setup.warm_up + setup.steps:
        if not (batch := await queue.batch("trainer", cursor, _DAY)):
            raise RuntimeError(f"no batch came for a day: {(await queue.status()).waiting_for}")
        cursor, made = batch.cursor, sum(group.tokens for group in batch.groups)
        await asyncio.sleep((made + setup.groups * setup.samples * setup.prompt_tokens) / setup.train_rate)
        await publishing
        publishing = asyncio.create_task(publish(batch.step))
        tokens, lags = tokens + made, lags + [batch.step - 1 - group.since for group in batch.groups]
        if batch.step == setup.warm_up:
            tokens, lags, start = 0, [], meters()
    publishing.cancel()
    seconds, prefilling, decoding = (after - before for before, after in zip(start, meters(), strict=True))
    fates, capacity = (await queue.status()).fates, seconds * setup.engines * setup.slots
    if max(lags) > setup.max_staleness or fates["stale"] or fates["dead"]:
        raise RuntimeError(f"a group was late or lost: the largest lag is {max(lags)}, and the fates are {fates}")
    busy = (prefilling + decoding) / capacity
    return {"rate": tokens / seconds, "busy": busy, "decoding": decoding / capacity, "lag": sum(lags) / len(lags)}


async def simulate(setup: Setup, path: Path) -> dict[str, float]:
    given = asdict(setup)
    settings = {f"rollout.{key}": given[key] for key in ("samples", "max_new_tokens", "concurrency", "save_seconds")}
    # These engines say nothing to a request that is waiting its turn.
    settings |= {"rollout.timeout_seconds": _DAY, "queue.progress_seconds": _DAY}
    folder = bare_runs.make(path, settings | {f"train.{key}": given[key] for key in ("groups", "max_staleness")})
    manifest, never = folder.manifest(), asyncio.Event()
    engines = {f"engine-{number}": SimulatedEngine(setup, manifest.model) for number in range(setup.engines)}

    async def discover() -> list[str]:
        return list(engines)

    async def work(name: str) -> None:
        pool = Pool(discover, lambda name: nullcontext(engines[name]))
        worker = Worker(Reporter(name), manifest, queue, folder.store, pool, Scorer(), lambda tokens: "")
        await race(pool.run(), worker.run(never))

    with folder.log(write=True) as log:
        async with coordinate(log, folder.store, manifest.config.policy(), asyncio.get_running_loop().time) as queue:
            every = list(engines.values())
            training = asyncio.create_task(train(queue, setup, every))
            workers = [work(f"rollout-{number}") for number in range(setup.workers)]
            await race(training, produce(queue, setup), follow(queue, every), *workers, *(it.run() for it in every))
    return training.result()


def measure(setup: Setup) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        return virtual_time.run(simulate(setup, Path(scratch, "run")))


def main() -> None:
    parser = arguments(__doc__)
    for it in fields(Setup):
        parser.add_argument(f"--{it.name.replace('_', '-')}", type=it.type, default=it.default, **it.metadata)
    parser.add_argument("--sweep", action="store_true", help="also try other bounds on staleness and on concurrency")
    options = parser.parse_args()
    setup = Setup(**{it.name: getattr(options, it.name) for it in fields(Setup)})
    print("Simulated engines and trainer, on a virtual clock:")
    for it in fields(Setup):
        print(f"  {it.name:<16}{getattr(setup, it.name):>8g}  {it.metadata['help']}")
    cases = {"simulated": setup}
    if options.sweep:
        cases |= {f"simulated/staleness-{bound}": replace(setup, max_staleness=bound) for bound in (1, 2, 3, 8)}
        cases |= {f"simulated/concurrency-{it}": replace(setup, concurrency=it) for it in (16, 32, 128)}
    results, synchronous = Results(), measure(replace(setup, max_staleness=0))
    for case, varied in cases.items():
        found = measure(varied)
        results.add(case, found.pop("rate"), synchronous["rate"], "/s", **found, peer_busy=synchronous["busy"])
    results.finish(options.json)


if __name__ == "__main__":
    main()

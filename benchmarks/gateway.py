"""What the gateway adds to a turn, beside direct calls of the same engine, and what a long episode costs.

The coordinator and the worker are `rollbook serve` and `rollbook rollout`, with SmolLM2's tokenizer. The engine is
simulated: a turn is 32 tokens in four pieces. The agents are coroutines of this process that post OpenAI's chat format
with a tool. Through the gateway a turn is matched to its history, templated, generated, parsed, and saved with every
sync on. A direct call sends as many token ids to the engine, and records nothing.
"""

import asyncio
import gc
import os
import random
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, closing
from functools import cache
from pathlib import Path
from statistics import fmean, quantiles

import aiohttp
import bare_runs
import msgspec
import psutil
from aiohttp import web
from msgspec.structs import replace
from results import Results, arguments

from rollbook import connections
from rollbook.consumers.agents.gateway import Gateway
from rollbook.consumers.engines.engine import Draw, EngineState, Piece, Request
from rollbook.daemon import Daemon
from rollbook.infra.hosts import free_ports
from rollbook.infra.processes import Child, module
from rollbook.infra.tasks import race
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.records import Prompt, pack_tokens

MODEL, GROUP, PIECES, REPLY_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 4, 32
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "the red door"}}\n</tool_call>'
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": PARAMETERS}}]
SEEN = "You see a long hall with a door at each end, and a lamp that someone has left burning on the floor. " * 2
Turn = Callable[[], Awaitable[int]]  # takes one, and gives the tokens so far


class SimulatedEngine:
    def __init__(self, reply: list[int], seconds: float) -> None:
        self.reply, self.seconds = reply, seconds

    async def state(self) -> EngineState:
        return EngineState(0, 0)

    async def generate(self, request: Request) -> AsyncGenerator[list[Piece], None]:
        reply, began = self.reply[: request.draws[0].max_new_tokens], time.monotonic()
        size = -(-len(reply) // PIECES)
        for at in range(0, len(reply), size):
            await asyncio.sleep(began + self.seconds * (at + size) / REPLY_TOKENS - time.monotonic())
            tokens = reply[at : at + size]
            yield [Piece(0, tokens, [-0.5] * len(tokens), 0, 0, "stop" if at + size >= len(reply) else None)]


def serve_engine(run: str, reply: str, seconds: str) -> None:
    daemon = Daemon(RunFolder(run), "engine")

    async def work(stop: asyncio.Event) -> None:
        async with daemon.joined(stop.is_set, SimulatedEngine(msgspec.json.decode(reply), float(seconds))):
            await stop.wait()

    daemon.run(work)


@cache
def in_worker() -> asyncio.Future:
    async def start() -> tuple[Gateway, aiohttp.ClientSession]:
        return await Gateway().__aenter__(), session()

    return asyncio.ensure_future(start())


async def rollout(task, episode) -> None:
    """Runs in the worker, where it stands for the start of an agent's process."""
    gateway, agents = await in_worker()
    with gateway.admit(episode) as key:
        async with agents.post(os.environ["AGENTS"], json=[gateway.url, key], raise_for_status=True):
            episode.reward = 1.0


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


def through_gateway(client: aiohttp.ClientSession, url: str, key: str) -> Turn:
    messages, headers = [{"role": "user", "content": SEEN}], {"Authorization": f"Bearer {key}"}

    async def turn() -> int:
        body = msgspec.json.encode({"model": "any", "messages": messages, "tools": TOOLS})
        async with client.post(f"{url}/v1/chat/completions", data=body, headers=headers, raise_for_status=True) as got:
            answer = msgspec.json.decode(await got.read())
        reply = answer["choices"][0]["message"]
        messages.extend([reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": SEEN}])
        return answer["usage"]["total_tokens"]

    return turn


def direct(engine, lengths: list[int]) -> Turn:
    tokens, left = [], iter(lengths)

    async def turn() -> int:
        tokens.extend([1000] * (next(left) - REPLY_TOKENS - len(tokens)))
        async for pieces in engine.generate(Request(tokens, [Draw(0, 0, [], 64)])):
            tokens.extend(token for piece in pieces for token in piece.tokens)
        return len(tokens)

    return turn


class Trial:
    """A run with its three processes, and agents that wait up to a fifth of the engine's time between turns."""

    def __init__(self, path: Path, model: Path, reply: list[int], seconds: float, episodes: int) -> None:
        from rollbook.consumers.models import source

        self.seconds, self.episodes, self.group = seconds, episodes, min(GROUP, episodes)
        settings = {"agent.rollout": f"{__file__}:rollout", "agent.concurrency": episodes, "agent.max_turns": 1000}
        settings |= {"rollout.samples": self.group, "rollout.concurrency": episodes, "reward.name": "none"}
        settings["prompts.chat_template"] = str(Path(__file__).parents[1] / "examples/calculator.jinja")
        self.folder = bare_runs.make(path, settings | {"train.groups": 10_000})
        manifest = self.folder.manifest()
        facts = source.adopt(model, self.folder.model, manifest.config.prompts)
        self.folder.write_manifest(replace(manifest, model=replace(facts, context=None)))
        [self.port], run = free_ports(1), self.folder.location
        commands = [module("rollbook", "serve", run), module("rollbook", "rollout", run)]
        commands.append([sys.executable, __file__, "engine", run, str(reply), str(seconds)])
        with (path / "output.log").open("ab") as output:
            agents = {"AGENTS": f"http://127.0.0.1:{self.port}"}
            self.children = [Child(command, output=output, environment=agents) for command in commands]
        self.worker = psutil.Process(self.children[1].pid)

    def close(self) -> None:
        for child in self.children:
            child.kill()

    async def converse(self, turn: Turn, turns: int, took: list[float]) -> list[int]:
        await asyncio.sleep(random.uniform(0, self.seconds))
        lengths = []
        for _ in range(turns):
            began = time.monotonic()
            lengths.append(await turn())
            took.append(1000 * (time.monotonic() - began - self.seconds))
            await asyncio.sleep(random.uniform(0, self.seconds / 5))
        return lengths

    async def measure(self, lengths_in_turns: list[int]) -> list[dict]:
        """The first is a warm-up."""

        async def agent(request: web.Request) -> web.Response:
            now["lengths"] = await self.converse(through_gateway(client, *await request.json()), turns, now["ours"])
            return web.Response()

        async def trials() -> None:
            nonlocal now, turns
            prompts = [Prompt(pack_tokens([1]), '"?"')] * (self.episodes // self.group)
            for done, turns in enumerate([1, *lengths_in_turns]):
                now, before = {"ours": [], "peer": []}, self._used()
                await queue.submit("s", done * len(prompts), prompts)
                while (status := await queue.status()).accepted < (done + 1) * len(prompts):
                    assert not status.failed, status.last_error
                    await asyncio.sleep(self.seconds / 4 or 0.02)
                now["cpu"], now["written"], now["kept"] = (a - b for a, b in zip(self._used(), before, strict=True))
                calls = (direct(engines, now["lengths"]) for _ in range(self.episodes))
                await asyncio.gather(*(self.converse(turn, turns, now["peer"]) for turn in calls))
                figures.append(now)

        now, turns, figures = {}, 0, []
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(session())
            queue = await stack.enter_async_context(connections.queue(self.folder, 60))
            application = web.Application()
            application.router.add_post("/", agent)
            await (runner := web.AppRunner(application)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", self.port, backlog=1024).start()
            await queue.join_trainer("t")
            await queue.publish("t", bare_runs.version(0))
            engines = connections.engines(self.folder, queue)
            await race(trials(), engines.run())
        return figures[1:]

    def _used(self) -> tuple[float, int, int]:
        """The worker's processor time, the bytes that it has sent to storage, and those of finished groups."""
        kept = sum(file.size for file in self.folder.store.files("packs"))
        return sum(self.worker.cpu_times()[:2]), self.worker.io_counters().write_bytes, kept


def main() -> None:
    from rollbook.consumers.models import source

    parser = arguments(__doc__)
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--turn-seconds", type=float, nargs="+", default=[4, 1], help="that the engine takes")
    options, model = parser.parse_args(), source.locate(MODEL)
    tokenizer = source.load_tokenizer(model)
    reply = tokenizer.encode(CALL)
    reply = [*tokenizer.encode(" So")[:1] * (REPLY_TOKENS - len(reply) - 1), *reply, tokenizer.eos_token_id]
    assert len(reply) == REPLY_TOKENS
    gc.freeze()
    results = Results()
    with tempfile.TemporaryDirectory() as scratch:
        for seconds in options.turn_seconds:
            with closing(Trial(Path(scratch, str(seconds)), model, reply, seconds, options.episodes)) as trial:
                [it] = asyncio.run(trial.measure([options.turns]))
            ours, peer = (quantiles(it[side], n=100) for side in ("ours", "peer"))
            added = {"added_mean_ms": fmean(it["ours"]) - fmean(it["peer"]), "added_median_ms": ours[49] - peer[49]}
            added |= {"added_p99_ms": ours[98] - peer[98], "worker_cpu_ms": 1000 * it["cpu"] / len(it["ours"])}
            turn = [1000 * seconds + fmean(it[side]) for side in ("ours", "peer")]
            results.add(f"turn/{options.episodes} episodes, {seconds:g} s", *turn, "ms", **added)
        with closing(Trial(Path(scratch, "long"), model, reply, 0.0, 1)) as trial:
            for turns, it in zip(sizes := [25, 50, 100, 200], asyncio.run(trial.measure(sizes)), strict=True):
                tokens = it["lengths"][-1]
                each = {"tokens": tokens, "us_a_token": 1000 * sum(it["ours"]) / tokens}
                each |= {"written_a_token": it["written"] / tokens, "kept_a_token": it["kept"] / tokens}
                results.add(f"episode/{turns} turns", sum(it["ours"]), sum(it["peer"]), "ms", **each)
    results.finish(options.json)


if __name__ == "__main__":
    serve_engine(*sys.argv[2:]) if sys.argv[1:2] == ["engine"] else main()

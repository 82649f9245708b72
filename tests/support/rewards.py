"""Short ways to score text, and a reward service whose faults the test decides."""

import json
from contextlib import asynccontextmanager

from aiohttp import web
from msgspec.structs import replace

from rollbook.consumers.rewards.pool import reward_pool
from rollbook.schemas.config import parse_config
from tests.support.queues import group, sample


def reward_config(**reward):
    return parse_config({"model": "m"} | {f"reward.{key}": value for key, value in reward.items()}).reward


def pool_of(**reward):
    return reward_pool(reward_config(**reward))


def answers(*texts, prompt="abc", label=10, **columns):
    samples = [replace(sample(index, (1000,), None), text=text) for index, text in enumerate(texts)]
    fields = {"prompt": prompt, "label": label, "metadata": columns}
    return replace(group(samples=samples), **{name: json.dumps(value) for name, value in fields.items()})


async def scores(pool, *texts, **row):
    """Each sample's reward, or else its error."""
    samples = (await pool.rescore(answers(*texts, **row))).samples
    assert all((it.reward is None) == bool(it.error) for it in samples)
    return [it.error or it.reward for it in samples]


async def details(pool, *texts, **row):
    return [json.loads(it.details) for it in (await pool.rescore(answers(*texts, **row))).samples]


class Service:
    """Scores a response by its length, unless `fault` gives a reply in its place."""

    def __init__(self):
        self.bodies, self.headers, self.fault, self.port = [], [], lambda body: None, 0

    async def _handle(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        reply = self.fault(body)
        return web.json_response(len(body["response"])) if reply is None else reply

    @asynccontextmanager
    async def up(self):
        app = web.Application()
        app.router.add_post("/score", self._handle)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        self.port = runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/score"
        try:
            yield self
        finally:
            await runner.cleanup()

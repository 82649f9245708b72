"""Manifests, files and engines for tests."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

import torch

from rollbook.consumers.engines.local.decoder import Decoder
from rollbook.consumers.engines.local.server import LocalEngine
from rollbook.consumers.engines.pool import Pool
from rollbook.infra import rpc
from rollbook.schemas.config import parse_config
from rollbook.schemas.config.engines import EngineConfig
from rollbook.schemas.manifest import Manifest, ModelFacts
from tests.support.models import VOCABULARY, weights_of
from tests.support.queues import version

FACTS = ModelFacts("", "", VOCABULARY, 512, [])


def manifest(settings=(), needs_label=False, facts=FACTS):
    return Manifest(1, "id", parse_config({"model": "m", **dict(settings)}), facts, None, needs_label)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@asynccontextmanager
async def running(work):
    """Run a coroutine beside the block, and raise what it raised."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise outcome


@asynccontextmanager
async def local_engine(folder, device="cpu", *, install=True, **config):
    engine = LocalEngine(Decoder(folder, EngineConfig(precision="float32", **config), torch.device(device)), FACTS)
    if install:
        await engine.install(weights_of(folder), version(0))
    async with running(engine.run()):
        yield engine


@asynccontextmanager
async def served(interface, target, pages=None):
    async with rpc.serve(interface, target, ["secret"], rpc.Listener(), pages or {}) as url:
        yield rpc.Endpoint(url, "secret")


def pool_of(members):
    async def discover():
        return list(members)

    return Pool(discover, lambda name: nullcontext(members[name]))


def train_in_process(run, steps=None):
    """The built-in trainer alone, on batches that are already recorded."""
    from rollbook.consumers.trainer.loop import train

    stored, said = run.folder.manifest(), []
    torch.set_num_threads(1)  # as the commands of these tests have
    with run.trainer() as link:
        train(
            link,
            run.folder,
            stored,
            torch.device("cpu"),
            said.append,
            lambda: steps is not None and f"step {steps + 1}" in said[-1],
        )


async def collect(engine, request):
    """Each sample's pieces."""
    pieces = {draw.index: [] for draw in request.draws}
    async for frame in engine.generate(request):
        for piece in frame:
            pieces[piece.index].append(piece)
    return pieces


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


def logprobs_of(pieces):
    return [logprob for piece in pieces for logprob in piece.logprobs]

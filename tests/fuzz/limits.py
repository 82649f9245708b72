"""Offers input far past each stated limit, with memory and CPU time capped: `python -m tests.fuzz.limits FOLDER`.

Each case runs in a fork. Its line of JSON gives the refusal, or whatever happened instead.
"""

import asyncio
import gzip
import json
import os
import resource
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from aiohttp import web

from rollbook import settings
from rollbook.consumers.agents.gateway import Gateway
from rollbook.consumers.rewards import answers
from rollbook.consumers.rewards.remote import Remote
from rollbook.infra import rpc
from rollbook.infra.rpc.server import listening
from rollbook.producers import evaluation, fields
from rollbook.producers.files import PromptFile
from rollbook.producers.formats import table  # noqa: F401  # so that its import is not counted
from rollbook.producers.intake import Intake, stored
from rollbook.schemas.config import parse_config
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.config.rollout import Part, RewardConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest, ModelFacts
from tests.support.queues import group, sample

MIB, HUGE_MIB, CAP_MIB, CPU_SECONDS = 1 << 20, 512, 320, 10


def sparse(name, head):
    """A huge file that takes no space: `head`, and then zeros."""
    with Path(name).open("wb") as file:
        file.write(head)
        file.truncate(HUGE_MIB * MIB)
    return Path(name)


def bomb(compress, head):
    return compress(head) + compress(b"x" * MIB) * HUGE_MIB


def written(name, data):
    Path(name).write_bytes(data)
    return Path(name)


def read(path):
    for row in PromptFile(path).in_order():
        stored(fields.extract(row.read(), PromptsConfig()))


def nested(depth):
    return b'{"prompt": "a", "x": ' + b"[" * depth + b"]" * depth + b"}\n"


def large_parquet():
    pq.write_table(pa.table({"prompt": ["x" * (17 * MIB)]}), "p.parquet", write_statistics=False)
    return Path("p.parquet")


def configure(**values):
    return parse_config({"model": "m"} | {key.replace("__", "."): value for key, value in values.items()})


def score(path):
    async def first():
        with path.open("rb") as file:
            async for graded in answers.grade(file, answers.Keys("a", "b"), SimpleNamespace(needs_label=False), None):
                raise InputError(graded.error)

    asyncio.run(first())


class Sink:
    async def take(self, data: bytes) -> None:
        pass


@asynccontextmanager
async def coordinator_door():
    async with rpc.serve(Sink, Sink(), ["secret"], rpc.Listener(), {}) as url:
        yield f"{url}/take", "secret"


@asynccontextmanager
async def gateway_door():
    async with Gateway() as gateway:
        with gateway.admit(None) as key:
            yield f"{gateway.url}/v1/chat/completions", key


def post(body, door=coordinator_door, **headers):
    async def send():
        async with (
            door() as (url, token),
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}", **headers}) as session,
            session.post(url, data=body) as response,
        ):
            if response.status in (400, 413):
                raise InputError(f"{response.status} {await response.text()}")

    asyncio.run(send())


def ask_remote_reward():
    async def answer(request):
        return web.Response(body=endless())

    async def ask():
        (application := web.Application()).router.add_post("/", answer)
        async with listening(application, rpc.Listener()) as url, aiohttp.ClientSession() as session:
            [outcome] = await Remote(session, url, Part("remote"), RewardConfig()).run(group(samples=[sample()]), str)
            raise InputError(outcome.error)

    asyncio.run(ask())


def described(**values):
    return Manifest(1, "id", configure(**values), ModelFacts("", "", 256, 4096, []), None, False)


def take_in(prompt):
    Intake(BYTES, described()).strictly([{"prompt": prompt}], "rows", 0)


def load_evaluation():
    row = zstandard.compress(b'{"prompt": "a", "notes": "%b"}\n' % (b"x" * MIB))
    evaluation.load(BYTES, described(evaluation__sets=[str(written("held.jsonl.zst", row * HUGE_MIB))]))


async def endless():
    while True:
        yield bytes(MIB)


BYTES = SimpleNamespace(chat_template=None, encode=lambda text, **_: list(text.encode()))  # a tokenizer
GZIPPED = {"Content-Encoding": "gzip"}
ROW, CSV = b'{"prompt": "', b"prompt,label\n"
CASES = {
    "a JSONL row": lambda: read(sparse("p.jsonl", ROW)),
    "a gzipped row": lambda: read(written("p.jsonl.gz", bomb(gzip.compress, ROW))),
    "a zstd row": lambda: read(written("p.jsonl.zst", bomb(zstandard.compress, ROW))),
    "a CSV row": lambda: read(written("p.csv.zst", bomb(zstandard.compress, CSV))),
    "a quoted CSV cell": lambda: read(written("p.csv.zst", bomb(zstandard.compress, CSV + b'"'))),
    "a Parquet row": lambda: read(large_parquet()),
    "a JSON document": lambda: read(written("p.json.zst", bomb(zstandard.compress, b'[\n"'))),
    "65 levels": lambda: read(written("p.jsonl", nested(65))),
    "a million levels": lambda: read(written("p.jsonl", nested(10**6))),
    "a million levels in a document": lambda: read(written("p.json", b"[\n" + nested(10**6) + b"]")),
    "a row of answers": lambda: score(sparse("answers.jsonl", ROW)),
    "a config file": lambda: settings.from_file(sparse("config.toml", b"")),
    "evaluation sets": partial(configure, evaluation__sets=[f"{n}.jsonl" for n in range(100_000)]),
    "samples": partial(configure, rollout__samples=10**9),
    "workers": partial(configure, rollout__workers=10**9),
    "ranks": partial(configure, train__ranks=10**9),
    "a request": lambda: post(sparse("body", b"").open("rb")),
    "a request with no length": lambda: post(endless()),
    "a compressed request": lambda: post(bomb(gzip.compress, b""), **GZIPPED),
    "a gateway request": lambda: post(endless(), gateway_door),
    "a compressed gateway request": lambda: post(bomb(gzip.compress, b""), gateway_door, **GZIPPED),
    "a reward service's answer": ask_remote_reward,
    "a long prompt": lambda: take_in("x" * (15 * MIB)),
    "an evaluation set": load_evaluation,
    "a control that reads it all": lambda: sparse("whole", b"").read_bytes(),
    "a request that claims a huge list": lambda: post(b"\x81\xa4data\xdd\xff\xff\xff\xff"),
}


def attempt(name):
    cap = psutil.Process().memory_info().data + CAP_MIB * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    try:
        CASES[name]()
    except InputError as error:
        return f"refused: {error}"
    except BaseException as error:
        return f"raised {error!r:.300}"
    return "taken"


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for case in CASES:
        if not (child := os.fork()):
            print(json.dumps([case, attempt(case)]), flush=True)
            os._exit(0)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(json.dumps([case, f"ended with {code}"]), flush=True)

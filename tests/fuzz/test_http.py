"""No request brings a server down, hangs it, or gets any answer but a result or one of our own errors."""

import asyncio
from collections import Counter
from random import Random

import aiohttp
import pytest
from msgspec import inspect, msgpack

from rollbook.consumers.engines.engine import Draw, Member, Request
from rollbook.infra.rpc.wire import ERRORS, methods_of
from rollbook.infra.store import FileStore
from rollbook.pipeline import snapshots
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.queue import Queue
from rollbook.schemas.records import Policy, Schedule
from tests.fuzz.mutations import FLOATS, NUMBERS, TEXTS, damaged, rounds
from tests.support import queues
from tests.support.fakes import MemoryLog
from tests.support.runs import local_engine, served

pytestmark = pytest.mark.anyio
LIKELY = {  # by a field's name, so that many requests get past the first check
    "task": ["s:0", "s:1", "s:2", "s:3"],
    "tasks": ["s:0", "s:1"],
    "source": ["s"],
    "trainer": ["t"],
    "name": ["held"],
    "pack": ["packs/a", "partials/a"],
    "packed_tokens": [b"1234"],
    "evaluation": [None],
    "refused": [None],
    "top_p": [1.0, 0.5],
    "temperature": [1.0, 0.0],
    "min_version": [0],
}


def generated(random, kind, name=""):
    """A value of the right type, with no regard for its meaning."""
    if name == "wait":  # a long one is no fault
        return random.choice([0, 0, 0, -1.0, 1e-4, float("nan")])
    if name in LIKELY and not isinstance(kind, inspect.ListType) and random.random() < 0.9:
        return random.choice(LIKELY[name])
    match kind:
        case inspect.StructType(fields=fields, array_like=array_like):
            values = {field.name: generated(random, field.type, field.name) for field in fields}
            return list(values.values()) if array_like else values
        case inspect.UnionType(types=types):
            return generated(random, random.choice(types), name)
        case inspect.CollectionType(item_type=item):
            return [generated(random, item, name) for _ in range(random.choice([0, 1, 1, 1, 2, 3]))]
        case inspect.TupleType(item_types=items):
            return [generated(random, item) for item in items]
        case inspect.IntType():
            return random.randrange(4) if random.random() < 0.85 else random.choice(NUMBERS)
        case inspect.LiteralType(values=values):
            return random.choice(values)
    simple = {"FloatType": FLOATS, "StrType": TEXTS, "BytesType": [b"", b"1", b"\xff" * 4], "BoolType": [True, False]}
    return random.choice(simple.get(type(kind).__name__, [None]))


class Caller:
    def __init__(self, session, endpoint):
        self._session, self._endpoint, self.statuses = session, endpoint, Counter()

    async def post(self, name, body):
        headers = {"Authorization": f"Bearer {self._endpoint.token}"}
        async with (
            asyncio.timeout(60),
            self._session.post(f"{self._endpoint.url}/{name}", data=body, headers=headers) as r,
        ):
            await r.read()
        self.statuses[r.status] += 1
        assert r.status == 200 or (r.status in ERRORS and r.status != 503), f"{name} {body!r:.600}"


def arguments_of(interface):
    return {name: inspect.type_info(method.arguments.type) for name, method in methods_of(interface).items()}


@pytest.mark.parametrize("evaluation", [Schedule(), Schedule(("held",), 1)])
async def test_the_coordinator_outlasts_any_calls_and_its_journal_can_be_opened_again(tmp_path, evaluation):
    kinds, statuses = arguments_of(Queue), Counter()
    for seed in rounds(6):
        random, log, store = Random(seed), MemoryLog(), FileStore(tmp_path / str(seed))
        policy = Policy(max_staleness=random.choice([None, 3]), max_attempts=2, evaluation=evaluation)
        async with (
            coordinate(log, store, policy) as queue,
            served(Queue, queue) as endpoint,
            aiohttp.ClientSession() as session,
        ):
            await queue.join_trainer("t")
            await queue.publish("t", queues.version(0))
            await queue.submit("s", 0, queues.prompts(8))
            await queues.lease(queue, 3)
            caller = Caller(session, endpoint)
            for name in random.choices([*kinds, *["complete", "save", "publish", "batch", "status"] * 2], k=150):
                body = msgpack.encode(generated(random, kinds[name]))
                await caller.post(
                    name, damaged(random, body) if b"wait" not in body and random.random() < 0.2 else body
                )
            await caller.post("status", msgpack.encode({}))
            fates, statuses = (await queue.status()).fates, statuses + caller.statuses
            assert not queue.watcher.done()
        assert snapshots.current(store, log).fates() == fates
        assert snapshots.current(FileStore(tmp_path / "none"), log).fates() == fates
    assert min(statuses[200], statuses[400]) > 50


async def test_a_lease_may_ask_for_any_number_of_tasks(store):
    async with coordinate(MemoryLog(), store, Policy()) as queue:
        await queue.submit("s", 0, queues.prompts(2))
        assert len(await queues.lease(queue, 2**64 - 1)) == 2


async def test_an_engine_outlasts_any_requests(tiny_model):
    kind = arguments_of(Member)["generate"]
    async with (
        local_engine(tiny_model) as engine,
        served(Member, engine) as endpoint,
        aiohttp.ClientSession() as session,
    ):
        caller = Caller(session, endpoint)
        for seed in rounds(200):
            random = Random(seed)
            arguments = generated(random, kind)
            arguments["request"]["min_version"] = random.choice([0, -1])  # a later one is rightly waited for
            await caller.post("generate", msgpack.encode(arguments))
            await caller.post("state", damaged(random, msgpack.encode({"request": arguments})))
        pieces = [piece async for some in engine.generate(Request([1], [Draw(0, 0, [], 2)])) for piece in some]
        assert sum(len(piece.tokens) for piece in pieces) == 2
        assert (await engine.state()).samples == 0


async def test_a_server_outlasts_broken_http(store):
    request = b"POST /source HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nConnection: close\r\n"
    bodies = [
        b"Content-Length: 8\r\n\r\n\x81\xa4name\xa1s",
        b"Transfer-Encoding: chunked\r\n\r\n8\r\n\x81\xa4name\xa1s\r\n0\r\n\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 8\r\n\r\n\x81\xa4name\xa1s",
    ]
    async with coordinate(MemoryLog(), store, Policy()) as queue, served(Queue, queue) as endpoint:
        host, port = endpoint.url.removeprefix("http://").split(":")

        async def answer(data):
            reader, writer = await asyncio.open_connection(host, port)
            writer.write(data)
            try:
                async with asyncio.timeout(60 if data == request + bodies[0] else 0.01):  # it may be owed more bytes
                    return (await reader.readline())[9:12]
            except (TimeoutError, ConnectionError):
                return b""
            finally:
                writer.close()

        for seed in rounds(300):
            data = damaged(random := Random(seed), request + random.choice(bodies))
            assert not (await answer(data)).startswith(b"5"), data
        assert await answer(request + bodies[0]) == b"200"

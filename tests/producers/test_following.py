import asyncio
import gzip
import json
from contextlib import asynccontextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.producers import following
from rollbook.producers.intake import Intake
from rollbook.schemas.records import Policy
from tests.support.fakes import MemoryLog
from tests.support.models import make_tokenizer
from tests.support.queues import fates, lease, until
from tests.support.runs import manifest, running, write_jsonl

INTAKE = Intake(make_tokenizer(), manifest())


class Rig:
    """Each `started` is a new coordinator and a new producer on the same journal."""

    def __init__(self, store):
        self.store, self.log, self.inbox, self.looks = store, MemoryLog(), store.root / "inbox", 0
        self.inbox.mkdir()

    @asynccontextmanager
    async def started(self, path=None, **policy):
        self.reporter = Reporter("producer")
        async with (
            coordinate(self.log, self.store, Policy(**policy)) as self.queue,
            running(following.follow(self.queue, path or self.inbox, INTAKE, self.reporter)),
        ):
            yield

    async def settled(self):
        """The fates, once the files as they are now have been looked at."""
        goal = self.looks + 2
        await until(lambda: self.looks > goal)
        return await fates(self.queue)

    async def prompts(self):
        await self.settled()
        return [(it.prompt.origin, json.loads(it.prompt.content)) for it in await lease(self.queue)]


@pytest.fixture
def rig(store, monkeypatch):
    rig, listing = Rig(store), following.listing

    def counted(path):
        rig.looks += 1
        return listing(path)

    for name, value in (("POLL_SECONDS", 0.001), ("SETTLE_SECONDS", 0), ("listing", counted)):
        monkeypatch.setattr(following, name, value)
    return rig


async def test_a_file_that_grows_by_any_bytes_across_restarts_gives_each_row_once(rig):
    data = '\ufeff{"prompt": "é"}\r\n\r\noops\n"b"\n{"prompt": "c"}\n{"prompt": "d"}'.encode()
    path = rig.inbox / "p.jsonl"
    for start in range(0, len(data), 4):
        async with rig.started(path):
            for piece in (data[start : start + 1], data[start + 1 : start + 4]):
                with path.open("ab") as file:
                    file.write(piece)
                await rig.settled()
    async with rig.started(path):
        assert await rig.settled() == {"pending": 4, "dead": 1}
        assert (await rig.queue.status()).last_dead.reason.startswith("p.jsonl:3: ")
        assert await rig.prompts() == [("p.jsonl:1", "é"), ("p.jsonl:4", "b"), ("p.jsonl:5", "c"), ("p.jsonl:6", "d")]


async def test_files_of_every_format_that_come_into_a_folder_are_taken_once(rig):
    (rig.inbox / "day").mkdir()
    pq.write_table(pa.table({"prompt": ["a"]}), rig.inbox / "z.parquet")
    (rig.inbox / "day/z.csv").write_text("prompt\nb\n")
    for name in (".hidden.jsonl", "e.jsonl.tmp"):
        write_jsonl(rig.inbox / name, ["e"])
    async with rig.started():
        assert await rig.settled() == {"pending": 2}
    (rig.inbox / "c.json").write_text('["c"]')
    (rig.inbox / "d.jsonl.gz").write_bytes(gzip.compress(b'"d"\n'))
    async with rig.started():
        assert await rig.settled() == {"pending": 4}
        (rig.inbox / "e.jsonl.tmp").rename(rig.inbox / "e.jsonl")
        names = ["day/z.csv:2", "z.parquet:1", "c.json:1", "d.jsonl.gz:1", "e.jsonl:1"]
        assert await rig.prompts() == list(zip(names, "bacde", strict=True))


async def test_a_restart_in_the_middle_of_a_whole_file_goes_on_from_the_next_row(rig, monkeypatch):
    monkeypatch.setattr(following, "_ROWS", 2)
    (rig.inbox / "p.csv").write_text("prompt\na\nb\nc\nd\ne\n")
    async with rig.started(max_pending=2):
        await until(lambda: fates(rig.queue))
        await asyncio.sleep(0.02)
        assert await fates(rig.queue) == {"pending": 2}
    async with rig.started():
        assert [prompt for _, prompt in await rig.prompts()] == list("abcde")


@pytest.mark.parametrize(
    ("name", "data"), [("p.gz.json", b'["a", "b"]'), ("p.jsonl.gz", gzip.compress(b'"a"\n"b"\n'))], ids=["json", "gzip"]
)
async def test_a_half_written_file_is_reported_and_taken_once_it_is_whole(rig, name, data):
    (rig.inbox / name).write_bytes(data[:-3])
    async with rig.started():
        assert await rig.settled() == {}
        assert name in rig.reporter.report.error
        (rig.inbox / name).write_bytes(data)
        assert await rig.settled() == {"pending": 2}
        assert rig.reporter.report.error is None


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv"])
async def test_a_rewritten_file_is_reported_and_the_others_go_on(rig, name):
    (rig.inbox / name).write_text('"prompt"\n"a"\n')
    async with rig.started():
        before = (await rig.settled())["pending"]
    (rig.inbox / name).write_text('"prompt"\n"b"\n"c"\n')
    write_jsonl(rig.inbox / "q.jsonl", ["d"])
    async with rig.started(rig.inbox / "*"):
        assert await rig.settled() == {"pending": before + 1}
        assert f"{name} was rewritten" in rig.reporter.report.error

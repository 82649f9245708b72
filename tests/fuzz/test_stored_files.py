"""Damaged files of a run are refused with our own errors, or passed over. None is taken for something else."""

import json

import anyio
import msgspec
import numpy as np
import pytest
import xxhash

from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import FileStore
from rollbook.pipeline import catalogue, checkpoints, journal, packs, snapshots
from rollbook.pipeline.audit import audit
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.folder import MANIFEST, RunFolder
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import Cursor, Policy
from tests.fuzz.mutations import NUMBERS, altered, damaged, fuzz
from tests.support import queues
from tests.support.fakes import MemoryLog
from tests.support.runs import manifest


@pytest.fixture
def log(store):
    async def work():
        async with coordinate(log, store, Policy()) as queue:
            await queue.join_trainer("t")
            await queue.publish("t", queues.version(0))
            await queue.submit("s", 0, queues.prompts(200))
            await queues.finish(queue, store, (await queues.lease(queue, 3))[:2])
            await queue.batch("t", Cursor())

    log = MemoryLog()
    anyio.run(work)
    return log


def fuzz_file(count, path, read, make=damaged):
    sound = path.read_bytes()

    def parse(data):
        path.write_bytes(data)
        read()

    fuzz(count, lambda random: make(random, sound) if random.random() < 0.95 else sound, parse)


def test_a_journal_with_damaged_lost_or_repeated_records_gives_its_own_events_or_an_error(log):
    sound = list(journal.events(log))

    def make(random):
        records, at = list(log.records), random.randrange(len(log.records))
        records[at : at + 1] = random.choice([[damaged(random, records[at])], [], [records[at]] * 2])
        return MemoryLog(records)

    def parse(other):
        found = list(journal.events(other))
        assert found == sound[: len(found)]

    fuzz(500, make, parse)


def test_a_journal_record_that_is_nonsense_under_a_right_hash_is_read_or_refused(log):
    def make(random):
        records, at = list(log.records), random.randrange(len(log.records))
        body = damaged(random, records[at][8:])
        records[at] = xxhash.xxh3_64_digest(body) + body
        return MemoryLog(records)

    fuzz(2000, make, lambda other: list(journal.events(other)))


def test_a_damaged_sqlite_file_gives_its_own_events_or_an_error(log, tmp_path):
    SqliteLog.create(path := tmp_path / "journal.sqlite")
    written, sound = SqliteLog(path, write=True), list(journal.events(log))
    written.extend(log.records)
    written.close()

    def make(random, data):
        at = random.choice([random.randrange(100), 4096 + random.randrange(30), -1 - random.randrange(1500)])
        return data[:at] + random.randbytes(1) + data[at:][1:]

    def read():
        opened = SqliteLog(path)
        try:
            found = list(journal.events(opened))
        finally:
            opened.close()
        assert found == sound[: len(found)]

    fuzz_file(400, path, read, make)


def test_a_damaged_snapshot_changes_no_count(log, store, tmp_path):
    sound = snapshots.current(FileStore(tmp_path / "none"), log).fates()

    def read():
        assert snapshots.current(store, log).fates() == sound
        if not snapshots.read(store, snapshots.STATE):
            raise DamagedError("it was passed over")

    fuzz_file(100, tmp_path / snapshots.STATE, read)


def test_a_damaged_pack_gives_no_group(store, tmp_path):
    refs = packs.write(store, [queues.group()])
    sound = bytes(store.get(refs[0].pack))

    def read():
        packs.read(store, refs)
        assert store.get(refs[0].pack) == sound

    fuzz_file(300, tmp_path / refs[0].pack, read)


def test_a_reference_to_a_missing_pack_or_row_is_refused(store):
    [ref] = packs.write(store, [queues.group()])

    def make(random):
        name = random.choice([ref.pack, ref.pack, "packs/none", "/a", "../a"])
        return msgspec.structs.replace(ref, pack=name, row=random.choice(NUMBERS))

    fuzz(200, make, lambda other: packs.read(store, [other]))


def test_a_damaged_checkpoint_gives_its_own_tensors_or_an_error(store, tmp_path):
    checkpoints.write(store, {"w": Tensor("U8", (2, 4), np.arange(8, dtype=np.uint8))}, Cursor(3), 1)

    def read():
        state, cursor = checkpoints.read(store, 3)
        assert (cursor, state["w"].shape, state["w"].data.tolist()) == (Cursor(3), (2, 4), list(range(8)))

    fuzz_file(600, tmp_path / checkpoints.name_of(3), read)


def test_a_damaged_catalogue_entry_is_itself_or_an_error(store, tmp_path):
    catalogue.write(store, entry := catalogue.Entry(0, 5, "t", 1, "h", b"12345678", {"s": (0, 4)}, 1, None), new=True)

    def read():
        assert catalogue.read(store) == [entry]

    fuzz_file(600, tmp_path / catalogue.name_of(0), read)


def test_a_damaged_manifest_is_read_or_refused(log, store, tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_manifest(manifest())

    def make(random, data):
        return (
            damaged(random, data) if random.random() < 0.5 else json.dumps(altered(random, json.loads(data))).encode()
        )

    fuzz_file(600, tmp_path / MANIFEST, lambda: folder.manifest().policy(), make)


def test_the_audit_reports_any_record_that_is_left_out_and_does_not_crash(log, store):
    for at in range(len(log.records)):
        assert audit(MemoryLog(log.records[:at] + log.records[at + 1 :]), store, manifest()).problems

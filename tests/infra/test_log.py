import secrets
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rollbook.infra.kafka import topics
from rollbook.infra.kafka.log import KafkaLog
from rollbook.infra.log import MAX_RECORD_BYTES
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.schemas.errors import DamagedError, FencedError
from tests.support.fakes import MemoryLog
from tests.support.services import kafka_config


@pytest.fixture
def path(tmp_path):
    SqliteLog.create(path := tmp_path / "odd ?#% name.sqlite")
    return path


@pytest.fixture(params=["sqlite", "memory", pytest.param("kafka", marks=pytest.mark.kafka)])
def log(request, path):
    if request.param == "kafka":
        config, topic = kafka_config(request.getfixturevalue("brokers")), secrets.token_hex(4)
        topics.ensure(config, topic, log=True)
        made = KafkaLog(config, topic, 30)
    else:
        made = SqliteLog(path, write=True) if request.param == "sqlite" else MemoryLog()
    with closing(made):
        yield made


def test_a_new_log_is_empty(log):
    assert (log.end(), list(log.read(0))) == (0, [])


def test_records_come_back_in_order_from_any_offset(log):
    records = [bytes([n]) * n for n in range(100)]
    assert [log.append(record) for record in records] == list(range(100))
    assert log.end() == 100
    for offset in (0, 31, 32, 99, 100, 200):
        assert list(log.read(offset)) == list(enumerate(records))[offset:]


def test_the_largest_records_are_read_by_two_readers_at_once_beside_appends(log):
    records = [secrets.token_bytes(MAX_RECORD_BYTES) for _ in range(12)]
    for record in records[:6]:
        log.append(record)
    with ThreadPoolExecutor() as threads:
        readings = [threads.submit(lambda start=start: list(log.read(start))) for start in (0, 3)]
        for record in records[6:]:
            log.append(record)
    for start, reading in zip((0, 3), readings, strict=True):
        found = reading.result()
        assert len(found) >= 6 - start
        assert found == list(enumerate(records))[start : start + len(found)]


def test_a_second_writer_is_refused_but_readers_are_not(path):
    with closing(SqliteLog(path, write=True)) as writer, closing(SqliteLog(path)) as reader:
        writer.append(b"a")
        assert list(reader.read(0)) == [(0, b"a")]
        with pytest.raises(FencedError, match="another coordinator"):
            SqliteLog(path, write=True)


def test_what_was_acknowledged_survives_a_kill(path):
    program = (
        "import sys, pathlib; from rollbook.infra.sqlite_log import SqliteLog\n"
        "log = SqliteLog(pathlib.Path(sys.argv[1]), write=True)\n"
        "while True: print(log.append(b'x' * 5000), flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE) as child:
        acknowledged = [int(child.stdout.readline()) for _ in range(300)]
        child.kill()
    with closing(SqliteLog(path)) as log:
        assert [offset for offset, record in log.read(0) if record == b"x" * 5000][:300] == acknowledged


def test_a_missing_record_or_a_foreign_file_is_reported(path):
    with closing(SqliteLog(path, write=True)) as log:
        for record in (b"a", b"b", b"c"):
            log.append(record)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("DELETE FROM log WHERE offset = 1")
    with closing(SqliteLog(path)) as log, pytest.raises(DamagedError, match="lacks record 1"):
        list(log.read(0))
    path.write_text("not a database" * 100)
    with pytest.raises(DamagedError, match="cannot read"):
        SqliteLog(path).end()

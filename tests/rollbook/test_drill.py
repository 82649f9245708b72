import json
import signal
import tempfile

import psutil
import pytest

from rollbook.drill import course, site, witness
from rollbook.drill.usage import Life, summarise
from rollbook.drill.witness import Witness
from rollbook.infra.s3_store import S3Store
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.weights.chain import Writer
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Cursor, Policy
from tests.support import queues
from tests.support.commands import ENVIRONMENT, Background, all_gone, command, sets, wait_for
from tests.support.fakes import MemoryLog
from tests.support.services import BUCKET, admin


def test_a_drill_passes_without_torch_and_leaves_only_what_was_there(tmp_path):
    (place := tmp_path / "place").mkdir()
    (place / "run.json").write_text("mine")
    (tmp_path / "torch.py").write_text("raise ImportError")
    paths = f"{tmp_path}:{ENVIRONMENT.get('PYTHONPATH', tmp_path)}"
    output = command(tmp_path, "drill", place, "--kills", 3, environment=ENVIRONMENT | {"PYTHONPATH": paths})
    assert "kill 3 of 3" in output and "PASSED" in output
    assert {path.name: path.read_text() for path in place.iterdir()} == {"run.json": "mine"}


def test_storage_that_loses_files_fails_the_drill_and_the_run_is_kept(tmp_path):
    with Background(tmp_path, "drill", "--kills", "1") as drill:
        drill.until(lambda: next(tmp_path.glob("rollbook-drill-*/packs/*.arrow"), None)).unlink()
        output = drill.finish(1)
    assert "is missing from" in output and "FAILED" in output
    assert f"kept in {next(tmp_path.glob('rollbook-drill-*'))}" in output


def test_a_drill_that_is_stopped_leaves_no_process_and_no_file(tmp_path):
    with Background(tmp_path, "drill") as drill:
        wait_for(lambda: any(tmp_path.glob("rollbook-drill-*/versions/*")))
        roles = psutil.Process(drill.process.pid).children()
        drill.process.send_signal(signal.SIGTERM)
        drill.finish(143)
    assert roles and all_gone(roles)
    assert not any(tmp_path.glob("rollbook-drill-*"))


@pytest.mark.anyio
async def test_the_witness_misses_what_the_journal_lost_and_weights_that_skipped_a_batch(store):
    log, writer = MemoryLog(), Writer(store, WeightsConfig(), [])
    async with coordinate(log, store, Policy()) as queue:
        await queue.join_trainer("t")
        await queue.submit("s", 0, queues.prompts(1))
        await queues.finish(queue, store, await queues.lease(queue))
        await queue.batch("t", Cursor())
        await queue.publish("t", writer.write(witness.first_weights(), 1))
    with tempfile.TemporaryFile("a+b") as file:
        seen = Witness(file)
        seen.note(witness.accepted("s:0", 1))
        seen.note(witness.accepted("s:1", 2))
        lost, skipped = seen.problems(log, store)
    assert "task s:1" in lost and "last weights" in skipped


@pytest.mark.parametrize(
    ("megabytes", "files", "grows"),
    [([50, 90, 91, 92], [9] * 4, False), ([90, 90, 95, 100], [9] * 4, True), ([90] * 4, [9, 9, 15, 20], True)],
)
def test_growth_after_the_warm_up_is_a_problem(megabytes, files, grows):
    [usage] = summarise([Life("worker", 1, 0, 5, [1] * 4, [1] * 4), Life("worker", 2, 0, 100, megabytes, files)])
    assert bool(usage.growth()) == grows


def test_a_soak_kills_every_role_and_spares_one_process_of_each_for_a_third_of_it():
    targets = list(course._targets(200))
    assert len(targets) == 200 and set(targets) == {course.ALL, *course.NAMES}
    assert not {course.ALL, "trainer", "engine", "worker-1"} & set(targets[67:134])
    assert not {course.ALL, "coordinator", "producer", "worker-1"} & set(targets[134:])


def test_a_drill_never_uses_the_topics_of_a_run(tmp_path):
    _, manifest = site.plan(str(tmp_path), {"kafka.brokers": "localhost:1", "kafka.prefix": "real"})
    assert manifest.topics == f"real.drill-{manifest.id}"


@pytest.mark.parametrize(("place", "settings"), [("none", {}), (".", {"train.steps": 1})])
def test_a_missing_folder_or_another_key_is_refused(tmp_path, place, settings):
    with pytest.raises(InputError):
        site.plan(str(tmp_path / place), settings)


@pytest.mark.kafka
@pytest.mark.s3
def test_a_drill_on_kafka_and_s3_leaves_no_topic_and_no_object(tmp_path, brokers, s3, monkeypatch):
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    store, keys = S3Store(f"s3://{BUCKET}/drills", tmp_path), sets({"kafka.brokers": ",".join(brokers.addresses)})
    store.put("mine", [b"mine"])
    output = command(tmp_path, "drill", store.location, "--kills", 3, "--json", *keys, environment=ENVIRONMENT | s3)
    assert json.loads(output.splitlines()[0])["problems"] == []
    assert [file.name for file in store.files("")] == ["mine"]
    with admin(brokers) as client:
        wait_for(lambda: not any("drill" in name for name in client.list_topics()))

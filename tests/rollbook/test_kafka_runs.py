"""Runs whose journal is on real Kafka brokers, with each role as a daemon."""

import asyncio
import json
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from kafka import KafkaConsumer, TopicPartition

import rollbook
from rollbook import connections
from rollbook.infra import rpc
from rollbook.pipeline import packs
from rollbook.pipeline.queue import Queue
from rollbook.schemas.records import Prompt, Result, pack_tokens
from tests.support.commands import ENVIRONMENT, Background, assert_clean, command, wait_for
from tests.support.queues import group, lease, prompts, sample, version
from tests.support.services import PROGRAMS, admin

pytestmark = pytest.mark.kafka
EXAMPLE = Path(__file__).parents[2] / "examples/read_samples.py"


@pytest.fixture
def create(project, brokers):
    def create(settings=(), name=None):
        own = {"kafka.brokers": brokers.addresses, "prompts.path": None, **dict(settings)}
        return rollbook.create(project / (name or f"run-{secrets.token_hex(3)}"), project / "config.toml", own)

    return create


def topic_of(run, kind):
    return f"rollbook.{run.folder.name}.{kind}"


def kcat(brokers, run, partition, lines):
    arguments = ["-P", "-b", brokers.addresses[0], "-t", topic_of(run, "prompts"), "-p", str(partition)]
    subprocess.run([PROGRAMS / "kcat", *arguments], input="".join(f"{it}\n" for it in lines), text=True, check=True)


def records(brokers, run, kind, count):
    with closing(KafkaConsumer(bootstrap_servers=brokers.addresses, consumer_timeout_ms=60_000)) as consumer:
        consumer.assign([place := TopicPartition(topic_of(run, kind), 0)])
        consumer.seek(place, 0)
        return [next(consumer) for _ in range(count)]


def test_kcat_writes_prompts_and_a_plain_script_reads_the_samples(project, brokers, create):
    run = create({"train.steps": 5, "queue.max_pending": 2})
    with admin(brokers) as client:
        client.create_partitions({topic_of(run, "prompts"): 3})
    wait_for(
        lambda: subprocess.check_output([PROGRAMS / "kcat", "-L", "-b", brokers.addresses[0]]).count(b"partition 2")
    )
    kcat(brokers, run, 0, ['{"prompt": "a"}', "{not json", '{"prompt": "b"}', '{"label": 1}'])
    with ExitStack() as stack:

        def start(role):
            return stack.enter_context(Background(project, role, run.folder.name))

        daemons = {role: start(role) for role in ("produce", "rollout", "engine", "serve")}
        wait_for(lambda: run.status().submitted == 4)
        kcat(brokers, run, 1, [json.dumps(f"more {n}") for n in range(5)])
        kcat(brokers, run, 2, [json.dumps({"question": f"last {n}"}) for n in range(3)])
        daemons["produce"].process.kill()
        daemons["produce"] = start("produce")
        wait_for(
            lambda: any(
                "reading Kafka" in it.doing and it.pid == daemons["produce"].process.pid for it in run.status().roles
            )
        )
        assert run.status().submitted == 4  # the queue is full, since no weights are out yet
        start("trainer").finish()
        for daemon in daemons.values():
            daemon.process.terminate()
            assert all(json.loads(line)["role"] for line in daemon.finish().splitlines())
    assert_clean(run.folder.path, trained=10)
    tasks = run.tasks().collect()
    expected = [f"{topic_of(run, 'prompts')}/{part}@{n}" for part, size in enumerate((4, 5, 3)) for n in range(size)]
    assert sorted(tasks["origin"]) == expected

    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, brokers.addresses[0], topic_of(run, "samples")], text=True
    )
    groups = run.samples().group_by("sequence", "task_id", maintain_order=True).agg("reward").collect()
    assert list(dict.fromkeys(printed.splitlines())) == [" ".join(map(str, row)) for row in groups.rows()]
    letters = [json.loads(record.value) for record in records(brokers, run, "dead", 2)]
    assert [(it["task_id"], it["record"]) for it in letters] == [
        ("kafka-0:1", "{not json"),
        ("kafka-0:3", '{"label": 1}'),
    ]
    assert "prompts/0@1: it is not a whole JSON value" in letters[0]["reason"]

    command(project, "copy", run.folder.name, "offline")
    assert rollbook.open(project / "offline").samples().collect().equals(run.samples().collect())
    assert rollbook.open(project / "offline").config.kafka.brokers == ()
    assert_clean(project / "offline", trained=10)


async def test_a_large_commit_is_journalled_and_a_large_group_is_sent_as_a_reference(project, brokers, create):
    run = create()
    async with run.queue() as queue:
        await queue.join_trainer("t")
        await queue.publish("t", version(0))
        await queue.submit("s", 0, [Prompt(pack_tokens([1, 2]), metadata=json.dumps(secrets.token_hex(3 << 20)))])
    async with run.queue() as queue:
        [held] = await lease(queue)
        assert len(held.prompt.metadata) > 6 << 20
        [ref] = packs.write(run.folder.store, [group("s:0", samples=[sample(tokens=[5] * 200_000)])])
        await queue.complete([Result(held.claim.number, ref)])
    with Background(project, "serve", run.folder.name), Background(project, "produce", run.folder.name):
        [record] = records(brokers, run, "samples", 1)
    assert dict(record.headers) == {"sequence": b"0", "content-type": b"application/json"}
    assert json.loads(record.value) == {
        "task_id": "s:0",
        "sequence": 0,
        "run": run.folder.location,
        "pack": ref.pack,
        "row": 0,
        "hash": ref.hash,
    }


async def test_a_coordinator_that_is_frozen_replaced_and_thawed_acknowledges_nothing_more(project, create):
    run = create()
    with Background(project, "serve", run.folder.name) as first:
        async with connections.queue(run.folder, 60) as queue:
            await queue.submit("s", 0, prompts(1))
            old = connections.locate(run.folder)
            assert "already serving" in command(project, "serve", run.folder.name, code=2)
            stranger = ENVIRONMENT | {connections.TOKEN: "not-the-token-of-this-run"}
            assert "already serving" in command(project, "serve", run.folder.name, code=2, environment=stranger)
            first.process.suspend()
            with Background(project, "serve", run.folder.name):
                assert (await queue.submit("s", 1, prompts(1))).count == 2  # the same caller finds the new one
                async with rpc.connect(Queue, "the old one", lambda: old, 0) as zombie:
                    calls = [zombie.submit("late", 0, prompts(1)), zombie.source("s"), zombie.heartbeat([])]
                    answers = asyncio.gather(*calls, return_exceptions=True)
                    await asyncio.sleep(0.3)
                    first.process.resume()
                    assert [type(answer) for answer in await answers] == [rollbook.UnavailableError] * 3
                assert "another coordinator has taken over" in first.finish(2)
                assert (await queue.submit("s", 2, prompts(1))).count == 3
    assert (run.audit().problems, run.tasks().collect()["task_id"].to_list()) == ([], ["s:0", "s:1", "s:2"])


def test_a_journal_is_never_shared_by_two_runs(project, create):
    run = create()
    run.submit(["a"])
    shutil.copytree(run.folder.path, project / "copied")
    with pytest.raises(rollbook.InputError, match="shares its journal"):
        rollbook.open(project / "copied").submit(["b"])
    shutil.rmtree(run.folder.path)
    with pytest.raises(rollbook.InputError, match="holds another run's journal"):
        create(name=run.folder.name)

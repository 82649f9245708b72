"""What an operator sees of the daemons: probes, metrics, logs and `status`."""

import asyncio
import json
import shutil
import threading

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rollbook
from rollbook import connections
from rollbook.display import status_text
from rollbook.infra.hosts import free_ports
from rollbook.pipeline import coordinator
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.placement import Job, _gpus
from rollbook.schemas.config import parse_config
from rollbook.schemas.errors import describe
from rollbook.schemas.records import Address, Policy
from tests.support.commands import ENVIRONMENT, Background
from tests.support.fakes import MemoryLog
from tests.support.queues import Clock, lease, prompts, until

TOKEN = "a-token-of-the-operator-s-own"


async def test_daemons_show_their_health_and_need_the_token_for_all_else(finished, monkeypatch):
    monkeypatch.setenv(connections.TOKEN, TOKEN)
    run, ports = rollbook.open(finished / "runs/config"), dict(zip(("serve", "produce"), free_ports(2), strict=True))

    def start(role):
        options = ["--host", "127.0.0.2", "--port", str(ports[role])]
        return Background(finished, role, "runs/config", *options, environment=ENVIRONMENT | {connections.TOKEN: TOKEN})

    async def ask(role, path, method="GET", token=None, **more):
        try:
            url, headers = f"http://127.0.0.2:{ports[role]}/{path}", {"Authorization": f"Bearer {token}"}
            async with aiohttp.request(method, url, headers=headers, **more) as response:
                return response.status, await response.text()
        except aiohttp.ClientConnectorError:
            return None

    async def is_ready(role):
        return await ask(role, "ready") == (200, "ready\n")

    with start("produce") as producer:
        assert await until(lambda: ask("produce", "health"), 120) == (200, "ok\n")
        assert not await is_ready("produce")
        with start("serve") as server:
            await until(lambda: is_ready("produce"), 120)
            assert await is_ready("serve")
            for role, path, method in [
                ("produce", "metrics", "GET"),
                ("serve", "metrics", "GET"),
                ("serve", "status", "POST"),
            ]:
                assert (await ask(role, path, method, "guess"))[0] == 401
            too_long = await ask("serve", "submit", "POST", TOKEN, data=aiohttp.BytesPayload(bytes((64 << 20) + 1)))
            assert too_long == (413, "a request may hold at most 64 MiB")
            families = text_string_to_metric_families((await ask("serve", "metrics", token=TOKEN))[1])
            figures = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
            assert (figures["rollbook_tasks", "trained"], figures["rollbook_step",]) == (8, 4)

            shutil.copytree(run.folder.path, finished / "copy")
            assert (run.status().live, rollbook.open(finished / "copy").status().live) == (True, False)
            server.process.terminate()
            [entry] = map(json.loads, server.finish().splitlines())
            assert (entry["role"], entry["level"], entry["run"]) == ("coordinator", "info", run.folder.location)
        producer.process.terminate()  # with no coordinator to tell, it still ends cleanly
        producer.finish()
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.folder.path.rglob("*") if path.is_file())


async def test_status_names_the_stage_the_oldest_lease_the_last_error_and_each_engine_s_version(store, monkeypatch):
    monkeypatch.setattr(coordinator, "STALL_SECONDS", 0.05)
    monkeypatch.setenv("JUDGE_API_KEY", "sk-very-secret")
    async with coordinate(log := MemoryLog(), store, Policy(), clock := Clock()) as queue:
        await queue.submit("s", 0, prompts(3))
        held = await lease(queue, 2, "rollout-7/abc")
        clock.now = 3
        await queue.release([held[0].claim], describe(OSError("sk-very-secret at https://me:pw@judge/")), True)
        clock.now = 8
        (engine := Reporter("engine-1")).offer(Address("http://127.0.0.1:1", "x"))
        engine.say("serving version 3", version=3)
        await queue.report(engine.report)
        status = await queue.status()
        assert (status.stage, status.roles[0].version) == ("rollout", 3)
        assert "s:1, on rollout-7 for 8 s" in status_text(status)
        assert "s:0, 5 s ago: OSError: $JUDGE_API_KEY at https://me:***@judge/" in status_text(status)
        assert not any(b"very-secret" in record for record in log.records)

        log.before_append = (gate := threading.Event()).wait
        stuck = asyncio.create_task(queue.submit("s", 3, prompts(1)))
        await asyncio.sleep(0)
        status = await queue.status()
        gate.set()
        assert (status.stage, status.submitted, (await stuck).count) == ("journal", 3, 4)


@pytest.mark.parametrize(
    ("settings", "in_cluster", "expected"),
    [
        ({}, 0, [0, 0, 0]),
        ({}, 8, [1, 1, 0]),
        ({"engine.count": 2}, 1, [0.333, 0.333, 0]),
        ({"ray.engine_gpus": 4, "train.device": "cpu"}, 8, [4, 0, 0]),
    ],
)
def test_ray_is_asked_for_the_gpus_that_each_role_needs(settings, in_cluster, expected):
    config = parse_config({"model": "m", **settings})
    assert [_gpus(config, Job(role, role), in_cluster) for role in ("engine", "trainer", "rollout")] == expected

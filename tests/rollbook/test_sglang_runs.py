"""Whole runs on real SGLang servers."""

import asyncio
import os
import re
from pathlib import Path

import psutil
import pytest

import rollbook
from rollbook import connections
from rollbook.consumers.engines.engine import Member
from rollbook.consumers.engines.sglang import client, health
from rollbook.consumers.models import source
from rollbook.consumers.models.conversion import to_torch
from rollbook.infra import rpc
from rollbook.pipeline.weights.chain import Follower
from tests.support import sglang
from tests.support.commands import ENVIRONMENT, Background, all_gone, assert_clean, command, sets, wait_for
from tests.support.runs import running

pytestmark = pytest.mark.sglang
SPARSE = {"train.learning_rate": 1e-6}


def serving(run):
    """The version that each engine says it serves."""
    found = {report.role: re.match(r"serving version (\d+)", report.doing) for report in run.status().roles}
    return {role: int(match[1]) for role, match in found.items() if match}


def server_of(training, name):
    return wait_for(training.role(name).children)[0]


async def note_checksums(address, seen):
    async with client.connect(address) as direct:
        while True:
            label = (await direct.get("model_info"))["weight_version"]
            if label not in seen:
                [found] = await sglang.checksums(direct)
                if label == (await direct.get("model_info"))["weight_version"]:
                    seen[label] = found
            await asyncio.sleep(0.3)


@pytest.mark.timeout(1200)
@pytest.mark.xdist_group("real_model")
async def test_the_demo_learns_and_the_server_holds_the_trainer_s_weights_at_every_version(tmp_path):
    """The first three steps use the plugin's fallback, and the rest the plugin."""
    model, seen = source.locate("HuggingFaceTB/SmolLM2-135M-Instruct"), {}
    with sglang.server(model, tmp_path) as launched:
        await sglang.until_ready(launched)
        settings = {"engine.kind": "sglang", "sglang.urls": launched.address.url}
        settings["train.learning_rate"] = 1e-5  # SGLang's draws differ between runs, and this steadies the plateau
        async with running(note_checksums(launched.address, seen)):
            for more in ({"sglang.in_place": "false", "train.steps": 3}, {}):
                arguments, environment = sets(settings | more), os.environ | sglang.keys(launched)
                await asyncio.to_thread(command, tmp_path, "demo", *arguments, environment=environment)
    run = rollbook.open(tmp_path / "runs/demo")
    steps, versions, follower = run.steps().collect(), run.published(), Follower(run.folder.store)
    assert steps["reward"].tail(5).mean() >= max(0.6, steps["reward"][0] + 0.25)  # the only untrained step
    assert steps["mismatch"].max() < 1e-3
    assert_clean(run.folder.path, trained=run.config.train.groups * len(steps))
    for count, version in enumerate(versions[:-1], 1):  # the run ends as the last is published
        follower.advance(versions[:count])
        found, tensors = seen[client.label(version)], {name: to_torch(t) for name, t in follower.weights.items()}
        assert (len(found), found) == (182, sglang.llama_checksums(tensors, found))
    log = (run.folder.logs / "attached-1.log").read_text()
    routes = {int(id): route for id, route in re.findall(r"serving version (\d+).*updated (in place|from disk)", log)}
    assert [routes[id] for id in (1, 2)] == ["from disk"] * 2
    assert {routes[version.id] for version in versions[4:-1]} == {"in place"}


@pytest.mark.timeout(900)
def test_one_engine_killed_in_mid_generation_and_one_in_mid_update_both_come_back_current(project):
    settings = {"engine.count": 2, "train.steps": 100_000, "train.max_staleness": 1, "rollout.max_new_tokens": 48}
    run = rollbook.create(project / "run", project / "config.toml", sglang.SETTINGS | SPARSE | settings)
    staging = project / "run/mirrors/engine-2/.staging"

    with Background(project, "train", "--run", "run") as training:
        wait_for(lambda: len(serving(run)) == 2 and run.status().step > 2, 300)
        first, second = (server_of(training, name) for name in ("engine-1", "engine-2"))
        victims = [first, second, *first.children(recursive=True), *second.children(recursive=True)]

        scheduler = sglang.scheduler(first)
        wait_for(lambda: freeze_if(scheduler, lambda: asyncio.run(samples_on(run, "engine-1"))))
        first.kill()
        scheduler = sglang.scheduler(second)
        wait_for(lambda: freeze_if(scheduler, lambda: is_patching(scheduler, staging), tries=500), 200)
        scheduler.kill()

        assert all_gone(victims, 60)
        step = run.status().step
        wait_for(lambda: len(found := serving(run)) == 2 and min(found.values()) > step + 1, 300)
        family = training.process.children(recursive=True)
        training.process.terminate()
        training.process.wait(60)
        assert all_gone(family)
    steps = run.status().step + 3
    command(project, "train", "--run", "run", *sets({"train.steps": steps, "engine.count": 1}))
    assert_clean(project / "run", trained=2 * steps)
    assert run.status().failed == 0
    hashes = {(str(version.id), version.hash) for version in run.published()}
    for name in ("engine-1", "engine-2"):
        log = (run.folder.logs / f"{name}.log").read_text()
        assert set(re.findall(r"serving version (\d+), hash (\w+)", log.partition("out of service")[2])) <= hashes
        assert "in place" in log.partition("out of service")[2]


def freeze_if(process, condition, tries=1):
    """Leave the process stopped if the condition holds while it is."""
    for _ in range(tries):
        if condition():
            process.suspend()
            if condition():
                return True
            process.resume()
    return False


def is_patching(process, staging):
    """The plugin has a patch file mapped only while it writes the weights."""
    return str(staging) in Path(f"/proc/{process.pid}/maps").read_text()


async def samples_on(run, name):
    async with run.queue() as queue:
        [address] = [report.address for report in await queue.engines() if report.role == name]
    endpoint = rpc.Endpoint(address.url, connections.token(run.folder))
    async with rpc.connect(Member, name, lambda: endpoint, 10) as engine:
        return (await engine.state()).samples


def test_a_server_joins_a_live_run_and_is_not_left_paused_by_a_killed_updater(project, sglang_server):
    asyncio.run(sglang.until_ready(sglang_server))
    settings = SPARSE | {"engine.count": 0, "train.steps": 30}
    run = rollbook.create(project / "run", project / "config.toml", settings)
    attach = ["engine", "run", "--name", "guest", "--url", sglang_server.address.url]
    environment = ENVIRONMENT | sglang.keys(sglang_server)
    (project / "hold").touch()
    with Background(project, "train", "--run", "run") as training:
        assert "set ROLLBOOK_SGLANG_API_KEY" in command(project, *attach, code=2)
        scheduler = sglang.scheduler(sglang.process(sglang_server))
        with Background(project, *attach, environment=environment):
            wait_for(lambda: serving(run).get("guest"))
            staging = project / "run/mirrors/guest/.staging"
            wait_for(lambda: freeze_if(scheduler, lambda: is_patching(scheduler, staging), tries=500))
        scheduler.resume()
        assert asyncio.run(generates(sglang_server.address))
        with Background(project, *attach, environment=environment):
            training.finish()
    assert_clean(project / "run", trained=60)


async def generates(address):
    async with client.connect(address) as direct:
        await direct.get("health_generate")
        return await health.is_ready(direct, 5)


def test_a_server_that_cannot_start_ends_the_run_with_its_own_words(project):
    settings = sglang.SETTINGS | {"sglang.arguments": "--no-such-flag"}
    output = command(project, "train", "config.toml", *sets(settings), code=2)
    assert re.search(r"engine-1: SGLang did not start: .*unrecognized arguments: --no-such-flag", output)
    assert not [
        process for process in psutil.Process().children(recursive=True) if "--no-such-flag" in process.cmdline()
    ]

"""Whole runs on Ray."""

import asyncio
import os
import time
from contextlib import closing

import polars as pl
import psutil
import pytest

import rollbook
from rollbook import connections
from tests.support.commands import ENVIRONMENT, Background, all_gone, assert_clean, command, sets
from tests.support.services import BUCKET, RayCluster, admin, require_loopback

pytestmark = pytest.mark.ray
UNCHANGING = pl.exclude("fate", "step", "lag")


@pytest.mark.kafka
@pytest.mark.s3
@pytest.mark.timeout(600)
def test_a_run_outlives_its_journal_s_leader_a_node_and_its_coordinator(project, brokers, s3, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "reader"))
    location, steps, seen, submitted = f"s3://{BUCKET}/runs/cluster", 16, [], []
    (project / "hold").touch()
    (project / "ray").mkdir()
    with closing(RayCluster(project / "ray", ENVIRONMENT | s3, [4, 4])) as cluster:
        settings = {"ray.address": cluster.address, "kafka.brokers": ",".join(brokers.addresses), "train.steps": steps}
        settings |= {"train.max_staleness": 1, "rollout.save_seconds": 0.5, "prompts.path": ""}
        arguments = ["train", "config.toml", "--run", location, *sets(settings)]
        environment = cluster.environment | {"XDG_CACHE_HOME": str(project / "driver")}
        with Background(project, *arguments, environment=environment) as training:
            training.wait_to_say("the roles' logs")
            run = rollbook.open(location)

            def status():
                time.sleep(0.1)
                return asyncio.run(ask())

            async def ask():
                async with connections.queue(run.folder, 60) as queue:
                    return await queue.status()

            def roles():
                return {report.role: report.pid for report in status().roles}

            def amid_work(fault):
                """Seconds from a fault, which strikes while tasks are leased, until a further group is accepted."""
                submitted.extend(run.submit(["acknowledged"] * 8))
                training.until(lambda: status().fates["leased"])
                begun, _ = time.monotonic(), fault()
                accepted = status().accepted
                training.until(lambda: (now := status()).accepted > accepted or now.accepted == len(submitted))
                seconds = time.monotonic() - begun
                training.until(lambda: status().step == len(submitted) // 2)
                seen.append(run.samples().collect())
                return seconds

            def coordinator():
                processes = (it for node in cluster.nodes if node.is_running() for it in node.children(recursive=True))
                return next(it for it in processes if it.status() != psutil.STATUS_ZOMBIE and "serve" in it.cmdline())

            run.scale(workers=2)
            training.until(lambda: {"trainer", "engine-1", "rollout-1", "rollout-2"} <= roles().keys())
            placed = [cluster.node_of(pid) for name, pid in roles().items() if name != "producer"]
            assert {*placed, cluster.node_of(coordinator().pid)} == set(cluster.nodes)
            amid_work(lambda: command(project, "scale", location, "--workers", 1, environment=os.environ))
            training.until(lambda: "Stopping rollout-2" in training.log.read_text())

            seconds = amid_work(lambda: coordinator().kill())
            print(f"work flowed {seconds:.1f} s after the coordinator was killed")
            assert seconds < 10

            with admin(brokers) as client:
                leader = client.describe_topics(["rollbook.cluster.journal"])[0]["partitions"][0]["leader_id"]
            try:
                print(f"work flowed {amid_work(lambda: brokers.kill(leader)):.1f} s after the leader was killed")
                node = cluster.node_of(roles()["trainer"])
                submitted.extend(run.submit(["acknowledged"] * 6))
                training.until(lambda: status().step > steps - 4)
                cluster.kill(node)
                submitted.extend(run.submit(["acknowledged"] * 2))
                assert "Restarting trainer: its node was lost" in training.finish()
            finally:
                brokers.start(leader)

    assert_clean(location, trained=2 * steps)
    samples = run.samples().collect()
    assert set(submitted) == set(samples["task_id"])
    for earlier in seen:
        assert samples.head(len(earlier)).select(UNCHANGING).equals(earlier.select(UNCHANGING))
    assert run.gc().compacted == 2 * steps
    fork = run.fork(f"s3://{BUCKET}/runs/fork", 5)
    assert fork.samples().drop("sequence").collect().equals(samples.filter(pl.col("step") <= 5).drop("sequence"))
    assert (fork.audit().problems, fork.status().step, len(fork.submit(["its own"]))) == ([], 5, 1)
    assert run.copy(project / "offline").samples().collect().equals(samples)
    assert rollbook.open(project / "offline").save_weights(project / "model").step == steps


def test_a_cluster_that_train_starts_keeps_to_this_machine_and_ends_with_it(project):
    require_loopback()
    settings = {"ray.address": "local", "charts.tensorboard": "board", "charts.wandb": "tests"}
    environment = ENVIRONMENT | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with Background(project, "train", "config.toml", *sets(settings), environment=environment) as training:
        trainer = training.role("trainer")
        [raylet] = [parent for parent in trainer.parents() if parent.name() == "raylet"]
        theirs, processes = raylet.environ(), training.process.children(recursive=True)
        assert theirs["RAY_USAGE_STATS_ENABLED"] == "0"
        assert theirs["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
        assert "ray_bootstrap_config.yaml" in os.listdir(theirs["HOME"])  # noqa: PTH208
        assert trainer.environ()["HOME"] == os.environ["HOME"]
        training.finish()
        assert all_gone(processes, 30)
    assert_clean(project / "runs/config", trained=8)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rewards = rollbook.open(project / "runs/config").steps().collect()["reward"].to_list()
    charted = EventAccumulator(str(project / "board/config")).Reload().Scalars("train/reward")
    assert ([it.step for it in charted], [it.value for it in charted]) == ([1, 2, 3, 4], pytest.approx(rewards))
    [offline] = (project / "runs/config/logs").glob("wandb/offline-run-*/*.wandb")
    assert offline.read_bytes().count(b"train/reward") >= 4

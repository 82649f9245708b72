"""Real Kafka brokers, Ray nodes and an S3 server, all on loopback."""

import json
import secrets
import socket
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from rollbook.infra.hosts import free_ports
from rollbook.infra.processes import Child
from rollbook.infra.ray.session import quiet_environment
from rollbook.schemas.config.operations import KafkaConfig
from tests.support.commands import wait_for

PROGRAMS = Path(__file__).parents[2] / ".venv-services/bin"
BUCKET = "rollbook"


def require_loopback():
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        pytest.fail("this test must have no way out of the machine: run it with `make test-all`, or tests/loopback")


def kafka_config(brokers, **more):
    return KafkaConfig(tuple(brokers.addresses), replicas=len(brokers.addresses), **more)


@contextmanager
def kafka_cluster(folder, count, settings=None, formatting=()):
    from rollbook.infra.kafka.brokers import Brokers

    require_loopback()
    with closing(Brokers(folder, free_ports(count), settings or {}, formatting)) as brokers:
        brokers.start()
        yield brokers


def admin(brokers):
    from kafka import KafkaAdminClient

    return closing(KafkaAdminClient(bootstrap_servers=brokers.addresses))


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def s3_server(folder):
    """Gives the environment that leads a client to it."""
    import boto3

    require_loopback()
    keys = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(8), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()] + [f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0.01", "-master.raftHashicorp"]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "server.log").open("wb") as output, pytest.MonkeyPatch.context() as patch:
        server = Child([str(PROGRAMS / "weed"), "server", *flags], output=output)
        try:
            wait_for(lambda: listens(ports["s3.port"]))
            for name, value in environment.items():
                patch.setenv(name, value)
            boto3.client("s3").create_bucket(Bucket=BUCKET)
            yield environment
        finally:
            server.kill()


class RayCluster:
    """A head with no CPUs, and worker nodes that share no cache folder. Each node is known by its raylet."""

    def __init__(self, folder, environment, cpus):
        require_loopback()
        self.environment = environment | quiet_environment(folder)
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        script = [sys.executable, str(Path(__file__).with_name("ray_nodes.py")), str(folder), *map(str, cpus)]
        with (log := folder / "nodes.log").open("wb") as output:
            self._child = Child(script, output=output, environment=self.environment)
        wait_for(lambda: self._child.exit_code() is not None or (folder / "up.json").exists())
        assert self._child.exit_code() is None, log.read_text()
        self.address, raylets = json.loads((folder / "up.json").read_text())
        self.nodes = [psutil.Process(pid) for pid in raylets]

    def node_of(self, pid):
        return next(node for node in self.nodes if node in psutil.Process(pid).parents())

    def kill(self, node):
        with suppress(psutil.NoSuchProcess):
            for process in [node, *node.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self.kill(psutil.Process(self._child.pid))
        self._child.kill()

"""Apache Kafka on loopback, for trying things out: `python -m rollbook.infra.kafka.brokers [1|3]`.

It needs Java 17 and Maven, which fetches the broker's jars once.
"""

import base64
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rollbook.infra.hosts import cache_folder, free_ports
from rollbook.infra.processes import Child, last_lines
from rollbook.schemas.errors import InputError, RollbookError, UnavailableError

_POM = Path(__file__).with_name("pom.xml")
_JARS = "kafka-4.3.2"
_START_SECONDS = 120.0


def fetch() -> Path:
    """The folder of jars."""
    jars = cache_folder() / _JARS
    if missing := [program for program in ("java", "mvn")[: 2 - jars.is_dir()] if not shutil.which(program)]:
        raise InputError(f"a local Kafka needs Java 17 and Maven, and {missing[0]} is not on the PATH")
    if not jars.is_dir():
        staged = jars.with_name(f".{_JARS}-{os.getpid()}")
        staged.mkdir(parents=True)
        shutil.copyfile(_POM, staged / _POM.name)
        command = ["mvn", "--quiet", "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=."]
        if subprocess.run(command, cwd=staged, check=False).returncode:
            shutil.rmtree(staged)
            raise UnavailableError("Maven could not fetch Kafka")
        staged.replace(jars)
    return jars


class Brokers:
    """Each node is a broker and a controller. They keep their data in `folder`, and die with this process."""

    def __init__(
        self, folder: Path, ports: Sequence[int], settings: Mapping[str, str] = {}, formatting: Sequence[str] = ()
    ) -> None:
        self.addresses = [f"127.0.0.1:{port}" for port in ports]
        self._folder, self._ports, self._jars = folder.absolute(), ports, fetch()
        self._children: dict[int, Child] = {}
        self._folder.mkdir(parents=True, exist_ok=True)
        controllers = free_ports(len(ports))
        cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        for node in range(len(ports)):
            own = self._settings(node, controllers)
            own["listeners"] += settings.get("listeners", "")
            own |= {key: value for key, value in settings.items() if key != "listeners"}
            self._file(node, "properties").write_text("".join(f"{key}={value}\n" for key, value in own.items()))
            if not self._file(node, "data").exists():
                tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", *formatting, "--config"]
                self._java(node, tool)
        for node, child in self._children.items():
            if child.wait(_START_SECONDS) != 0:
                raise self._failure(node)
            child.kill()

    def start(self, *nodes: int) -> None:
        """These nodes, or all. A quorum must be started before any one can come up."""
        nodes = nodes or tuple(range(len(self._ports)))
        for node in nodes:
            self._file(node, "log").unlink(missing_ok=True)
            self._java(node, ["kafka.Kafka"])
        deadline = time.monotonic() + _START_SECONDS
        for node in nodes:
            while b"Kafka Server started" not in self._file(node, "log").read_bytes():
                if self._children[node].exit_code() is not None or time.monotonic() > deadline:
                    raise self._failure(node)
                time.sleep(0.1)

    def kill(self, node: int) -> None:
        self._children.pop(node).kill()

    def close(self) -> None:
        for node in list(self._children):
            self.kill(node)

    def _settings(self, node: int, controllers: Sequence[int]) -> dict[str, str]:
        copies = str(len(controllers))
        return {
            "node.id": str(node),
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.addresses[node]},CONTROLLER://127.0.0.1:{controllers[node]}",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{id}@127.0.0.1:{port}" for id, port in enumerate(controllers)),
            "log.dirs": str(self._file(node, "data")),
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": "1",
        }

    def _java(self, node: int, arguments: list[str]) -> None:
        java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{self._jars}/*"]
        with self._file(node, "log").open("ab") as output:
            self._children[node] = Child([*java, *arguments, str(self._file(node, "properties"))], output=output)

    def _file(self, node: int, suffix: str) -> Path:
        return self._folder / f"node-{node}.{suffix}"

    def _failure(self, node: int) -> RollbookError:
        log = self._file(node, "log")
        self.close()
        said = [line for line in last_lines(log) if not line.startswith("\t")]
        return RollbookError(f"Kafka's node {node} did not start: {''.join(said[-1:])} (see {log})")


def main(
    count: Annotated[int, typer.Argument(min=1, max=3, help="How many brokers.")] = 1,
    port: Annotated[int, typer.Option(help="The first broker's; the others follow it.")] = 9092,
    folder: Annotated[Path | None, typer.Option(help="Where they keep their data. Default: runs/kafka-COUNT.")] = None,
) -> None:
    """Run Apache Kafka on loopback, until Ctrl-C."""
    try:
        for number in range(port, port + count):
            socket.create_server(("127.0.0.1", number)).close()
        with closing(Brokers(folder or Path("runs", f"kafka-{count}"), range(port, port + count))) as brokers:
            brokers.start()
            settings = f"--set kafka.brokers={','.join(brokers.addresses)} --set kafka.replicas={count}"
            print(f"Kafka is up. Train with {settings}", flush=True)
            signal.pause()
    except (RollbookError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)

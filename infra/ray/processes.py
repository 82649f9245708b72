"""Commands on Ray's nodes. Each has an actor that holds its resources, and dies with that actor."""

import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from rollbook.infra.processes import LOST, Child, module

_POLL_SECONDS = 0.2
_READ_BYTES = 1 << 20


class _Host:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        own = {"ROLLBOOK_HOST": own_address(), **environment}
        if home := os.environ.get("ROLLBOOK_OWN_HOME"):
            own["HOME"] = home
        self._output, self._read = tempfile.TemporaryFile("a+b"), 0  # noqa: SIM115
        self._child = Child(module(*arguments), output=self._output, environment=own)

    def poll(self) -> tuple[int | None, bytes]:
        """The exit code, once all output has been handed over, and the next of that output."""
        code = self._child.wait(_POLL_SECONDS)
        output = os.pread(self._output.fileno(), _READ_BYTES, self._read)
        self._read += len(output)
        return code if len(output) < _READ_BYTES else None, output

    def ask_to_stop(self) -> None:
        self._child.ask_to_stop()


_Actor: Any = ray.remote(_Host)


def own_address() -> str:
    return str(ray.util.get_node_ip_address())


def cluster_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


class RayProcess:
    """Implements `Process` for `python -m ARGUMENTS…`, whose output is added to `log` on this host."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, cpus: float, gpus: float
    ) -> None:
        actor = _Actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy="SPREAD")
        self._actor, self._log = actor.remote(arguments, environment), log
        self._poll = self._actor.poll.remote()
        self._code: int | None = None
        self._need: str | None = f"a Ray node with {cpus:g} CPUs and {gpus:g} GPUs free"

    def exit_code(self) -> int | None:
        if self._code is None and ray.wait([self._poll], timeout=0)[0]:
            try:
                self._code, output = ray.get(self._poll)
            except ray.exceptions.RayError as error:
                raised = isinstance(error, ray.exceptions.ActorDiedError) and error.actor_init_failed
                self._code, output = (1, f"{error}\n".encode()) if raised else (LOST, b"")
            self._need = None
            if output:
                with self._log.open("ab") as file:
                    file.write(output)
            if self._code is None:
                self._poll = self._actor.poll.remote()
        return self._code

    def unplaced(self) -> str | None:
        return self._need

    def ask_to_stop(self) -> None:
        if self._need:
            self.kill()
        else:
            self._actor.ask_to_stop.remote()

    def kill(self) -> None:
        ray.kill(self._actor)
        self._code = -signal.SIGKILL if self._code is None else self._code

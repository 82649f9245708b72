"""Joins a Ray cluster, or starts one of a single node that talks to nobody."""

import logging
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollbook.infra.hosts import free_ports
from rollbook.infra.processes import Child, last_lines, module
from rollbook.schemas.errors import UnavailableError, describe

_START_SECONDS = 60.0
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # Ray reports once even that reporting is off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback, and do not find an address by way of a resolver
}


@contextmanager
def session(address: str, cpus: float) -> Iterator[None]:
    """The address `local` starts a cluster with at least `cpus`, which ends with the block."""
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(
                _environment(_QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()})
            )
            address = stack.enter_context(_own_cluster(cpus))
        elif address != "auto" and not _listens(address):  # Ray itself would keep trying for minutes
            raise UnavailableError(f"config key ray.address: nothing answers at {address}")
        import ray  # only now, since it reads the environment as it loads

        if not ray.is_initialized():
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, configure_logging=True)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise UnavailableError(f"config key ray.address: {address} failed: {describe(error)}") from None
            stack.callback(ray.shutdown)
        yield


def quiet_environment(home: Path) -> dict[str, str]:
    """For a node that must call no outside address. Without this file, a head asks the clouds' metadata services."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return _QUIET | {"HOME": str(home), "ROLLBOOK_OWN_HOME": str(Path.home())}


@contextmanager
def _own_cluster(cpus: float) -> Iterator[str]:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory(prefix="rb-ray-", ignore_cleanup_errors=True) as home:
        flags = [f"--port={port}", f"--num-cpus={max(os.cpu_count() or 1, int(cpus) + 1)}", f"--temp-dir={home}"]
        flags += ["--head", "--block", "--include-dashboard=false", "--object-store-memory=100000000"]
        log = Path(home, "head.log")
        with log.open("wb") as output:
            command = module("ray.scripts.scripts", "start", *flags)
            head = Child(command, output=output, environment=quiet_environment(Path(home)) | {"PYTHONUNBUFFERED": "1"})
        try:
            deadline = time.monotonic() + _START_SECONDS
            while b"Ray runtime started" not in log.read_bytes():
                if head.wait(0.05) is not None or time.monotonic() > deadline:
                    raise UnavailableError(f"Ray did not start: {''.join(last_lines(log)[-1:])}")
            yield f"127.0.0.1:{port}"
        finally:
            head.stop(5)


def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)

"""Starts an SGLang server that listens on loopback, needs keys, has the plugin, and dies with this process."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

import rollbook.schemas
from rollbook.consumers.engines.sglang.client import Address
from rollbook.infra.hosts import free_ports
from rollbook.infra.processes import Child, last_lines, module
from rollbook.schemas.config import Config
from rollbook.schemas.errors import InputError

_ENTRY_POINTS = "[sglang.srt.plugins]\nrollbook = rollbook.consumers.engines.sglang.plugin:register\n"
_FLAGS = "--incremental-streaming-output --sleep-on-idle --log-level-http warning"
_CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --disable-overlap-schedule --grammar-backend none"
    " --max-total-tokens 16384 --max-running-requests 64"
)
_OURS = ("--host", "--port", "--api-key", "--admin-api-key", "--config", "--model-path", "--weight-version")
_FIND = "import importlib.util, sys; sys.exit(sys.version_info < (3, 11) or not importlib.util.find_spec('sglang'))"


class Launched(NamedTuple):
    address: Address
    child: Child
    log: Path

    def last_words(self) -> str:
        lines = last_lines(self.log)
        errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception): |.*: error: ", line)]
        return f"{errors[-1][:500] if errors else 'it gave no error'} (see {self.log})"


def python_of(config: Config) -> str:
    python = shutil.which(config.sglang.python or sys.executable)
    if not python:
        raise InputError(f"config key sglang.python: there is no program {config.sglang.python}")
    return python


def arguments_of(config: Config) -> list[str]:
    try:
        arguments = shlex.split(config.sglang.arguments)
    except ValueError as error:
        raise InputError(f"config key sglang.arguments cannot be read: {error}") from None
    if taken := [flag for flag in _OURS if flag in (argument.partition("=")[0] for argument in arguments)]:
        raise InputError(f"config key sglang.arguments cannot hold {taken[0]}, which Rollbook sets")
    return arguments


def check(config: Config) -> None:
    """Refuse a config that could not launch, before anything slow is done."""
    arguments_of(config)
    if subprocess.run([python_of(config), "-P", "-c", _FIND], check=False).returncode:
        raise InputError(f"config key sglang.python: {python_of(config)} must be Python 3.11 or later, with sglang")


@contextmanager
def launch(config: Config, model: Path, gpus: Sequence[int], log: Path, label: str) -> Iterator[Launched]:
    """The server is still loading when the block begins."""
    [port] = free_ports(1)
    address = Address(f"http://127.0.0.1:{port}", secrets.token_hex(24), secrets.token_hex(24))
    private = model / ".launch"
    shutil.rmtree(private, ignore_errors=True)
    private.mkdir(mode=0o700)
    with log.open("ab") as output:
        keys = private / "keys.yaml"  # not on the command line, which every user can read
        keys.write_bytes(msgspec.json.encode({"api-key": address.api_key, "admin-api-key": address.admin_key}))
        arguments = ["sglang.launch_server", "--config", str(keys), "--host", "127.0.0.1", "--port", str(port)]
        arguments += ["--model-path", str(model), "--weight-version", label, *_flags(config, gpus)]
        environment = _environment(config, private, gpus)
        child = Child(module(*arguments, python=python_of(config)), output=output, environment=environment)
        try:
            yield Launched(address, child, log)
        finally:
            child.kill()
            shutil.rmtree(private, ignore_errors=True)


def _flags(config: Config, gpus: Sequence[int]) -> list[str]:
    """The user's come last, and so win."""
    engine, flags = config.engine, _FLAGS.split()
    if engine.device == "cpu":
        flags += _CPU_FLAGS.split()
    if engine.precision != "auto" or engine.device == "cpu":
        flags += ["--dtype", "float32" if engine.precision == "auto" else engine.precision]
    if len(gpus) > 1:
        flags += ["--tp-size", str(len(gpus))]
    return flags + arguments_of(config)


def _environment(config: Config, private: Path, gpus: Sequence[int]) -> dict[str, str]:
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [_offer_plugin(private), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(Path(python_of(config)).parent), os.environ.get("PATH", os.defpath)]),
        # Left alone, torch's rendezvous and its transports listen on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{private / 'rendezvous'}",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if config.engine.device == "cpu":
        environment |= {"OMP_NUM_THREADS": str(config.engine.threads or 1), "TORCHDYNAMO_DISABLE": "1"}
    return environment | ({"CUDA_VISIBLE_DEVICES": _visible(gpus)} if gpus else {})


def _visible(gpus: Sequence[int]) -> str:
    """GPUs are numbered as torch numbers them in this process, which may have been given only some."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = list(map(str, range(max(gpus) + 1))) if given is None else given.replace(",", " ").split()
    if max(gpus) >= len(names):
        raise InputError(f"there is no GPU {max(gpus)}: CUDA_VISIBLE_DEVICES names {len(names)}, numbered from 0")
    return ",".join(names[gpu] for gpu in gpus)


def _offer_plugin(private: Path) -> str:
    """A folder in which another environment finds this package and its entry point, and none of its dependencies."""
    (private / "rollbook").symlink_to(Path(rollbook.schemas.__file__).parent.parent)
    (info := private / "rollbook-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rollbook\nVersion: 0\n")
    (info / "entry_points.txt").write_text(_ENTRY_POINTS)
    return str(private)

"""What can be checked of them with no container engine."""

import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from rollbook import settings
from rollbook.cli import app
from rollbook.schemas.config import parse_config
from tests.support.services import PROGRAMS

ROOT = Path(__file__).parents[2]
COMPOSE, KUBERAY = (ROOT / "infra/deploy" / name for name in ("compose.yaml", "kuberay.yaml"))
COMMANDS = [
    service["command"] for service in yaml.safe_load(COMPOSE.read_text())["services"].values() if "command" in service
]


@pytest.mark.parametrize("line", [*COMMANDS, yaml.safe_load(KUBERAY.read_text())["spec"]["entrypoint"]])
def test_each_command_and_its_settings_are_accepted(line):
    program, name, *arguments = shlex.split(line)
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert (program, given["run"].endswith("runs/demo")) == ("rollbook", True)
    if "config" in given:
        file = settings.from_file(ROOT / str(given["config"]).removeprefix("/source/"))
        assert parse_config(file | settings.from_assignments(given["assignments"])).kafka.brokers


@pytest.mark.kafka
def test_compose_accepts_its_file():
    services = subprocess.check_output(
        [PROGRAMS / "docker-compose", "--file", COMPOSE, "config", "--services"], text=True
    ).split()
    assert {"kafka-3", "serve", "trainer"} <= set(services)

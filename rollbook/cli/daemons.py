"""Commands that run one role each. `rollbook train` starts these same commands."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rollbook.cli.options import RunArgument
from rollbook.schemas.errors import InputError

if TYPE_CHECKING:
    from rollbook.pipeline.folder import RunFolder

app = typer.Typer()


@app.command()
def serve(run: RunArgument) -> None:
    """Run the coordinator alone."""
    from rollbook import roles

    roles.serve(_start(run))


@app.command()
def produce(run: RunArgument) -> None:
    """Run the producer alone."""
    from rollbook import roles

    roles.produce(_start(run))


@app.command()
def rollout(run: RunArgument, name: Annotated[str, Option(help="Each worker needs its own.")] = "rollout-1") -> None:
    """Run one rollout worker alone."""
    from rollbook import roles

    if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name in ("train", "trainer", "engine", "producer", "coordinator"):
        raise InputError("--name must be up to 64 letters, digits, dots and dashes, and not the name of another role")
    roles.rollout(_start(run), name)


@app.command()
def engine(run: RunArgument) -> None:
    """Run the local engine alone."""
    from rollbook import roles

    roles.engine(_start(run))


@app.command()
def trainer(run: RunArgument) -> None:
    """Run the trainer alone."""
    from rollbook import roles

    roles.trainer(_start(run))


def _start(run: Path) -> "RunFolder":
    from rollbook.pipeline.folder import RunFolder

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollbook").setLevel(logging.INFO)
    return RunFolder(run)

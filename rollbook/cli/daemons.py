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

    roles.rollout(_start(run), _checked(name))


@app.command()
def engine(
    run: RunArgument,
    name: Annotated[str, Option(help="Each engine needs its own.")] = "engine-1",
    url: Annotated[str | None, Option(help="Attach this running SGLang server.")] = None,
    gpu: Annotated[list[int] | None, Option(min=0, help="A GPU to use. Repeat it for tensor parallelism.")] = None,
) -> None:
    """Run one engine alone. It can join and leave a live run."""
    from rollbook import roles
    from rollbook.schemas.config import checked_url

    folder, gpus = _start(run), gpu or []
    if url or folder.manifest().config.engine.kind == "sglang":
        roles.sglang_engine(folder, _checked(name), gpus, url and checked_url(url, "--url"))
    elif len(gpus) > 1:
        raise InputError("a local engine uses one --gpu")
    else:
        roles.local_engine(folder, _checked(name), gpus)


@app.command()
def trainer(run: RunArgument) -> None:
    """Run the trainer alone."""
    from rollbook import roles

    roles.trainer(_start(run))


def _checked(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name in ("train", "trainer", "producer", "coordinator"):
        raise InputError("--name must be up to 64 letters, digits, dots and dashes, and not the name of another role")
    return name


def _start(run: Path) -> "RunFolder":
    from rollbook.pipeline.folder import RunFolder

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollbook").setLevel(logging.INFO)
    return RunFolder(run)

"""Commands that run one role each. `rollbook train` starts these same commands."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rollbook.cli.options import RunArgument
from rollbook.schemas.errors import EXIT_CODE, InputError, RollbookError, describe

if TYPE_CHECKING:
    from rollbook.daemon import Daemon

app = typer.Typer()
Host = Annotated[str | None, Option(envvar="ROLLBOOK_HOST", help="The address to listen on. Default: network.host.")]
Port = Annotated[int, Option(min=0, max=65535, help="Also serves /health, /ready and /metrics. Default: any.")]
Name = Annotated[str | None, Option(help="Each needs its own. Default: the role and this host's name.")]


@app.command()
def serve(run: RunArgument, host: Host = None, port: Port = 0) -> None:
    """Run the coordinator alone."""
    from rollbook.roles import coordinator

    with _daemon(run, "coordinator", host, port) as daemon:
        coordinator.run(daemon)


@app.command()
def produce(run: RunArgument, host: Host = None, port: Port = 0) -> None:
    """Run the producer alone: the prompt files and, on Kafka, the topics."""
    from rollbook.roles import producer

    with _daemon(run, "producer", host, port) as daemon:
        producer.run(daemon)


@app.command()
def rollout(run: RunArgument, name: Name = None, host: Host = None, port: Port = 0) -> None:
    """Run one rollout worker alone. It can join and leave a live run."""
    from rollbook.roles import rollout

    with _daemon(run, _named("rollout", name), host, port) as daemon:
        rollout.run(daemon)


@app.command()
def engine(
    run: RunArgument,
    name: Name = None,
    url: Annotated[str | None, Option(help="Attach this running SGLang server.")] = None,
    gpu: Annotated[list[int] | None, Option(min=0, help="A GPU to use. Repeat it for tensor parallelism.")] = None,
    host: Host = None,
    port: Port = 0,
) -> None:
    """Run one engine alone. It can join and leave a live run."""
    from rollbook.schemas.config.values import checked_url

    gpus = gpu or []
    with _daemon(run, _named("engine", name), host, port) as daemon:
        if url or daemon.config.engine.kind == "sglang":
            from rollbook.roles import sglang_engine

            sglang_engine.run(daemon, gpus, url and checked_url(url, "--url"))
        elif len(gpus) > 1:
            raise InputError("a local engine uses one --gpu")
        else:
            from rollbook.roles import local_engine

            local_engine.run(daemon, gpus)


@app.command()
def trainer(run: RunArgument, host: Host = None, port: Port = 0) -> None:
    """Run the trainer alone."""
    from rollbook.roles import trainer

    with _daemon(run, "trainer", host, port) as daemon:
        trainer.run(daemon)


def _named(role: str, name: str | None) -> str:
    name = name or f"{role}-{socket.gethostname()}"[:64]
    if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name in ("train", "trainer", "producer", "coordinator", "gc"):
        raise InputError("--name must be up to 64 letters, digits, dots and dashes, and not the name of another role")
    return name


@contextmanager
def _daemon(run: str, name: str, host: str | None, port: int) -> Iterator["Daemon"]:
    """However it ends, the log says so in its own form."""
    from rollbook.daemon import Daemon
    from rollbook.infra import logs
    from rollbook.pipeline.folder import RunFolder

    folder = RunFolder(run)
    logs.configure(name, folder.location)
    code = 0
    try:
        yield Daemon(folder, name, host, port)
    except Exception as error:
        expected = isinstance(error, RollbookError | OSError)
        logging.getLogger(__name__).critical("%s", describe(error), exc_info=not expected)
        code = EXIT_CODE if expected else 1
    # All is durable by now. The interpreter's own ending waits for stuck threads, and has libraries write to the log.
    sys.stdout.flush()
    logging.shutdown()
    os._exit(code)

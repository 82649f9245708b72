"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import os
import sys

import typer

from rollbook.cli import analysis, archives, daemons, delta, drill, inspection, prompts, score, training
from rollbook.schemas.errors import EXIT_CODE, RollbookError, describe, printable

app = typer.Typer(
    help="A durable data pipeline for reinforcement learning on language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for commands in (training, inspection, prompts, score, archives, analysis, drill, daemons):
    app.add_typer(commands.app)
app.add_typer(delta.app, name="delta")


def _leave_quickly() -> None:
    """Triton reports what is left uncollected as leaks, which would bury a command's last words."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # Torch and transformers make so many objects that the collector's defaults cost seconds at start and at exit.
    gc.set_threshold(100_000)
    atexit.register(_leave_quickly)
    try:
        app(prog_name="rollbook")
    except (RollbookError, OSError) as error:
        print(f"error: {printable(describe(error))}", file=sys.stderr)
        sys.exit(EXIT_CODE)

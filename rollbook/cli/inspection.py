"""Commands that read a run or a file, and change neither."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollbook.cli.options import AsJson, RunArgument, as_json_text
from rollbook.schemas.errors import printable

app = typer.Typer()
_SHOWN_PROBLEMS = 50


@app.command()
def status(
    run: RunArgument,
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Show it again each second, until Ctrl-C.")] = False,
) -> None:
    """Show a run's step, its tasks' fates, and what it is waiting for."""
    from rollbook.display import status_text
    from rollbook.run import Run

    opened = Run(run)
    while True:
        found = opened.status()
        if watch and not as_json and sys.stdout.isatty():
            print("\x1b[H\x1b[2J", end="")
        print(as_json_text(found) if as_json else status_text(found), flush=True)
        if not watch:
            return
        time.sleep(1)


@app.command()
def audit(run: RunArgument, as_json: AsJson = False) -> None:
    """Check the journal, packs, batches and weights against each other."""
    from rollbook.archive import Archive
    from rollbook.display import fates_line

    found = Archive(run).audit()
    if as_json:
        print(as_json_text({"submitted": found.submitted, **found.fates, "problems": found.problems}))
    else:
        print(fates_line(found.submitted, found.fates))
        for problem in found.problems[:_SHOWN_PROBLEMS]:
            print(f"problem: {printable(problem)}")
        print(f"Problems: {len(found.problems)}." if found.problems else "No problems.")
    raise typer.Exit(1 if found.problems else 0)


@app.command()
def weights(
    run: RunArgument,
    out: Annotated[Path, Argument(help="A new or empty folder.", show_default=False)],
    step: Annotated[int | None, Option(help="0 is the starting model. Default: the newest.")] = None,
) -> None:
    """Write a step's weights as a Hugging Face model folder."""
    from rollbook.archive import Archive

    version = Archive(run).save_weights(out, step)
    print(printable(f"Wrote step {version.step} (version {version.id}, hash {version.hash}) to {out}"))

"""`rollbook delta`: the change between two model folders, as one file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rollbook.pipeline.weights.folder_delta import Progress, Summary

app = typer.Typer(help="Make and apply weight deltas.", no_args_is_help=True)

Old = Annotated[Path, typer.Argument(help="The folder of safetensors that the receiver has.")]
Threads = Annotated[int | None, typer.Option(min=1, help="How many threads to use.", show_default="cores, up to 4")]


@app.command()
def make(
    old: Old,
    new: Annotated[Path, typer.Argument(help="The folder of safetensors that it should get.")],
    delta: Annotated[Path, typer.Argument(help="The file to write.")],
    threads: Threads = None,
) -> None:
    """Write the change from OLD to NEW as the file DELTA."""
    from rollbook.pipeline.weights import folder_delta

    _run("Encoding", delta, lambda progress: folder_delta.make(old, new, delta, progress, threads))


@app.command()
def apply(
    old: Old,
    delta: Annotated[Path, typer.Argument(help="A delta that was made from OLD.")],
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    threads: Threads = None,
) -> None:
    """Rebuild the new weights from OLD and DELTA, verified, in the folder OUT."""
    from rollbook.pipeline.weights import folder_delta

    _run("Applying", out, lambda progress: folder_delta.apply(old, delta, out, progress, threads))


def _run(activity: str, written: Path, work: "Callable[[Progress], Summary]") -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import Progress

    console, start = Console(stderr=True), time.perf_counter()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(activity, total=None)
        summary = work(lambda total, done: bar.update(task, total=total, advance=done))
    if summary.left_out:
        typer.echo(f"Left out, as neither a shard nor a small side file: {', '.join(summary.left_out)}", err=True)
    typer.echo(
        f"{written}: {summary.changed / max(summary.elements, 1):.2%} of {summary.elements:,} weights changed, "
        f"{decimal(summary.delta_bytes)} of delta for {decimal(summary.weight_bytes)}, "
        f"{time.perf_counter() - start:.1f} s, hash {summary.result}"
    )

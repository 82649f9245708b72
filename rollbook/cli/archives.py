"""Commands that make new runs and scores from old runs, and keep a run's size in bounds."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollbook.cli.options import AsJson, Assignments, RunArgument, as_json_text
from rollbook.cli.training import run_to_end
from rollbook.schemas.errors import InputError, printable

app = typer.Typer()
NewRun = Annotated[str, Argument(metavar="NEW_RUN", help="A new or empty folder, or an s3:// URL.", show_default=False)]


@app.command()
def replay(
    run: RunArgument,
    new_run: NewRun,
    assignments: Assignments = None,
    scores: Annotated[str | None, Option(help="Train on these scores from `rescore`.")] = None,
) -> None:
    """Train on a run's recorded batches, with no engine. Run it again to resume."""
    from rollbook import settings
    from rollbook.run import Run

    run_to_end(new_run, Run(run).replaying(new_run, settings.from_assignments(assignments or []), scores))


@app.command()
def fork(
    run: RunArgument,
    new_run: NewRun,
    step: Annotated[int, Option(min=0, help="The last step to inherit.", show_default=False)],
    assignments: Assignments = None,
) -> None:
    """Make a run that goes on from a step of another."""
    from rollbook import settings
    from rollbook.run import Run

    steps = Run(run).fork(new_run, step, settings.from_assignments(assignments or [])).config.train.steps
    more = " --set train.steps=N" if steps == step else ""
    print(printable(f"Forked at step {step} of {steps}. Go on with: rollbook train --run {new_run}{more}"))


@app.command()
def rescore(
    run: RunArgument,
    reward: Annotated[str, Option(help="As config key reward.name.", show_default=False)],
    name: Annotated[str | None, Option(help="For the scores. Default: the reward's.")] = None,
    assignments: Assignments = None,
) -> None:
    """Score a run's stored samples with another reward, and keep the old scores. Run it again to resume."""
    import polars as pl

    from rollbook import settings
    from rollbook.run import Run

    def progress(done: int, of: int) -> None:
        print(f"{done} of {of} groups", flush=True)

    opened = Run(run)
    name = opened.rescore(reward, settings.from_assignments(assignments or []), name=name, progress=progress)
    figures = pl.len(), pl.mean("reward"), pl.count("error"), pl.col("error").drop_nulls().first().alias("first")
    count, mean, errors, first = opened.scores(name).select(figures).collect().row(0)
    if count and errors == count:
        raise InputError(f"the reward failed on all {count} samples, the first time because {first}")
    print(f"{count} samples have the column reward_{name}, whose mean is {mean or 0:.4g}.")
    if errors:
        print(printable(f"{errors} have no score, the first because {first}"))


@app.command("import")
def import_(
    new_run: NewRun,
    dumps: Annotated[list[Path], Argument(help="slime's .pt files, or folders of them.", show_default=False)],
    model: Annotated[str | None, Option(help="The model that they began with, to replay or decode them.")] = None,
    reward_key: Annotated[str | None, Option(help="The part to use, where a reward has several.")] = None,
) -> None:
    """Make a run of slime's rollout dumps, without running code from them."""
    import rollbook

    status = rollbook.import_slime(new_run, *dumps, model=model, reward_key=reward_key).status()
    print(printable(f"Imported {status.accepted} groups in {status.steps} steps to {new_run}"))


@app.command()
def gc(
    run: RunArgument,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Compact packs into Parquet, and delete old checkpoints, old versions and orphans. Safe on a live run."""
    from rich.filesize import decimal

    from rollbook import settings
    from rollbook.run import Run

    done = Run(run).gc(settings.from_assignments(assignments or []), dry_run=dry_run)
    if as_json:
        print(as_json_text(done._asdict() | {"removals": [removal._asdict() for removal in done.removals]}))
        return
    print(
        f"Would compact {done.compacted} groups."
        if dry_run
        else f"Compacted {done.compacted} groups into {decimal(done.written)}."
    )
    for reason, count in Counter(removal.reason for removal in done.removals).items():
        found = [removal for removal in done.removals if removal.reason == reason]
        size = decimal(sum(removal.size for removal in found))
        print(f"{'Would delete' if dry_run else 'Deleted'} {count} files, {size}: {reason}")
        for removal in found if dry_run and reason != "compacted" else ():
            print(printable(f"  {removal.name}"))

"""Commands that create and train runs."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rollbook.cli.options import Assignments, RunArgument
from rollbook.schemas.errors import InputError, printable

if TYPE_CHECKING:
    from rollbook.run import Run

app = typer.Typer()
DEMO = Path(__file__).parent.parent / "demo" / "demo.toml"
ConfigArgument = Annotated[Path | None, Argument(metavar="[CONFIG.toml]", help="Without it, the run's own config.")]
RunOption = Annotated[str | None, Option("--run", metavar="DIR", help="A folder or s3:// URL. Default: runs/CONFIG.")]


@app.command()
def demo(run: RunOption = None, assignments: Assignments = None) -> None:
    """Teach a small model to add, on a CPU, in a few minutes."""
    train(DEMO, run, assignments)


@app.command()
def train(
    config: ConfigArgument = None,
    run: RunOption = None,
    assignments: Assignments = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and show the plan; write nothing.")] = False,
) -> None:
    """Run every role until the last step. Run it again to resume."""
    from rollbook import settings
    from rollbook.run import Run

    path, overrides = _run_path(config, run), settings.from_assignments(assignments or [])
    if dry_run:
        _show_plan(path, config, overrides)
    else:
        run_to_end(path, Run.claimed(path, config, overrides))


def run_to_end(path: str, claimed: AbstractContextManager["Run"]) -> None:
    from rollbook import display
    from rollbook.supervisor import supervise

    progress = display.Progress()
    with progress.live, claimed as opened:
        logs = opened.folder.logs if opened.folder.remote else Path(path, opened.folder.logs.name)
        progress.note(f"Run {path}, with {opened.config.model}; the roles' logs are in {logs}")
        stopped_by = supervise(opened.folder, opened.config, progress)
    status = opened.status()
    print(display.summary_text(status, opened.published()))
    if (origin := opened.origin) and origin.kind == "fork" and origin.hash:
        rebuilt = [version.hash for version in opened.published() if version.step == origin.step]
        if rebuilt and origin.hash not in rebuilt:
            print(f"The parent had deleted step {origin.step}, and replay rebuilt it with other rounding.")
    if stopped_by:
        print(f"Stopped at step {status.step} of {status.steps}. Run the same command to go on.")
        raise typer.Exit(128 + stopped_by)
    if status.step < opened.config.train.steps:
        ending = f"prompts ran out at step {status.step} of {status.steps}; raise prompts.epochs to go on"
        if not status.step:
            raise InputError(f"too few tasks were completed for one step: the {ending}")
        print(f"The {ending}.")


@app.command()
def create(config: ConfigArgument = None, run: RunOption = None, assignments: Assignments = None) -> None:
    """Make a run without starting it, or change a stopped run's config."""
    from rollbook import settings
    from rollbook.run import Run

    created = Run.create(_run_path(config, run), config, settings.from_assignments(assignments or []))
    print(printable(created.folder.location))


@app.command()
def retry(
    run: RunArgument, tasks: Annotated[list[str] | None, Argument(help="Task ids. Default: all.")] = None
) -> None:
    """Give dead tasks a new set of attempts."""
    from rollbook.run import Run

    revived = Run(run).retry(tasks or None)
    print(f"{len(revived)} dead tasks are pending again.")
    if missed := set(tasks or ()) - set(revived):
        raise InputError(f"{min(missed)} is not a task that died in a rollout, so it cannot be retried")


@app.command()
def scale(
    run: RunArgument,
    workers: Annotated[int | None, Option(help="Rollout workers.")] = None,
    engines: Annotated[int | None, Option(help="Engines that `train` starts.")] = None,
) -> None:
    """Change how many workers and engines a run has, while it runs."""
    from rollbook.run import Run

    (opened := Run(run)).scale(workers=workers, engines=engines)
    print(f"Workers: {opened.config.rollout.workers}. Engines: {opened.config.own_engines()}.")


@app.command()
def copy(run: RunArgument, out: Annotated[Path, Argument(help="A new or empty folder.", show_default=False)]) -> None:
    """Copy a run, even a live one, to a folder that needs neither Kafka nor S3."""
    from rollbook.run import Run

    print(printable(Run(run).copy(out).folder.location))


def _run_path(config: Path | None, run: str | None) -> str:
    from rollbook.pipeline.folder import RunFolder

    if run and not config and not RunFolder(run).exists():
        raise InputError(f"{run} is not a run; give a config file to create it")
    if not run and not config:
        raise InputError("give a config file, or --run with the folder of a run to go on with")
    return run or str(Path("runs", config.stem if config else ""))


def _show_plan(path: str, config: Path | None, overrides: dict[str, str | None]) -> None:
    import msgspec

    from rollbook import preparation
    from rollbook.pipeline.folder import RunFolder
    from rollbook.run import configure

    folder = RunFolder(path)
    with preparation.plan(folder, configure(folder, config, overrides)) as plan:
        settings = plan.manifest.config.flat().items()
        lines = [f"{key} = {msgspec.json.encode(value).decode()}" for key, value in settings if value is not None]
        refused = [prompt.refused for prompt in plan.first_prompts if prompt.refused]
        if plan.first_prompts:
            lines.append(f"# {len(refused)} of the first {len(plan.first_prompts)} rows would be refused")
        lines += [f"# {reason}" for reason in refused[:10]]
        lines.append(f"# This would {'go on with' if folder.exists() else 'create'} {path}")
    print(printable("\n".join(lines)))

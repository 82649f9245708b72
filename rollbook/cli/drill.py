"""The crash drill."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rollbook.cli.options import AsJson, Assignments, as_json_text
from rollbook.schemas.errors import printable

if TYPE_CHECKING:
    from rollbook.drill.course import Verdict

app = typer.Typer()
_SHOWN_PROBLEMS = 20


@app.command()
def drill(
    place: Annotated[str, Argument(help="A folder, or s3://BUCKET/PREFIX. What is there is left alone.")] = ".",
    kills: Annotated[int, Option(min=1, help="200 make a soak of about five minutes.")] = 30,
    config: Annotated[Path | None, Option(help="Take the kafka and network keys of this config file.")] = None,
    assignments: Assignments = None,
    keep: Annotated[bool, Option("--keep", help="Keep the drill's run even if it passes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Test your storage: kill the processes of a small run again and again, then audit it."""
    from rollbook import settings
    from rollbook.drill import course, site

    stored = settings.from_file(config) if config else {}
    chosen = {key: value for key, value in stored.items() if key.startswith(site.SECTIONS)}
    chosen |= settings.anchored(settings.from_assignments(assignments or []), Path.cwd())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    verdict = course.drill(place, chosen, kills, keep=keep, say=lambda line: print(printable(line), file=sys.stderr))
    print(as_json_text(verdict) if as_json else printable("\n".join(_lines(verdict))))
    raise typer.Exit(1 if verdict.problems else 0)


def _lines(verdict: "Verdict") -> list[str]:
    from rollbook.display import fates_line
    from rollbook.drill.usage import JUDGED_SECONDS

    kills = ", ".join(f"{name} {count}" for name, count in verdict.kills.items()) or "none"
    lines = [f"Kills: {kills}", f"{verdict.steps} steps in {verdict.seconds:.0f} s"]
    lines.append(fates_line(verdict.submitted, verdict.fates))
    if verdict.usage:
        lines.append(f"\n{'Longest life':<21}{'MB, in each quarter of it':<30}Open files")
    for it in verdict.usage:
        memory, files = "".join(f"{n:<7}" for n in it.megabytes), "".join(f"{n:<4}" for n in it.open_files)
        trend = "grows" if it.growth() else "flat" if it.seconds >= JUDGED_SECONDS else "too short to judge"
        lines.append(f"{it.role:<12}{it.seconds:>5.0f} s  {memory}  {files}  {trend}")
    lines += ["", *(f"problem: {problem}" for problem in verdict.problems[:_SHOWN_PROBLEMS])]
    if verdict.problems:
        lines.append(f"FAILED. Problems: {len(verdict.problems)}.")
    else:
        lines.append(f"PASSED. All {verdict.acknowledged} acknowledged groups and versions were kept.")
    return lines + [f"The run is kept in {verdict.location}"] * verdict.kept

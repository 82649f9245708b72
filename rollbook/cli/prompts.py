"""The command that shows prompt files as they will be read."""

import sys
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rollbook.cli.options import AsJson, Assignments, as_json_text
from rollbook.schemas.errors import InputError, printable

if TYPE_CHECKING:
    from rollbook.producers.intake import Intake
    from rollbook.producers.rows import Row
    from rollbook.producers.survey import Survey
    from rollbook.schemas.config import Config

app = typer.Typer()
_NO_MODEL = "-"


@app.command()
def prompts(
    files: Annotated[
        list[str],
        Argument(metavar="FILE...", help="Files, folders or globs, each with or without @[a:b]; or one CONFIG.toml."),
    ],
    model: Annotated[str | None, Option(help="Also show what this model is given, and count its tokens.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Read only this many rows of each source.")] = None,
    metadata: Annotated[bool, Option("--metadata", help="Also show each row's origin and other fields.")] = False,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Show prompts and labels as they will be read. Bad rows and notices go to standard error."""
    from rollbook.producers.sources import open_sources
    from rollbook.producers.survey import Survey

    config, survey = _configure(files, model, assignments or []), Survey()
    sources = open_sources(config.prompts)
    intake = None if config.model == _NO_MODEL else _intake(config)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    for source in sources:
        before = survey.rows
        for row in islice(source.in_order(), limit):
            try:
                shown = _shown(row, config, intake, survey, metadata)
            except InputError as error:
                print(printable(survey.refuse(row, error)), file=sys.stderr)
            else:
                print(as_json_text(shown) if as_json else printable(_plain(row.origin, shown)))
        if survey.rows == before:
            raise InputError(f"{source.name} has no rows")
    notices = [notice for source in sources for notice in source.notices] + survey.notices()
    for notice in notices + (intake.notices if intake else []):
        print(f"notice: {printable(notice)}", file=sys.stderr)
    if survey.bad:
        raise InputError(f"{survey.bad} of {survey.rows} rows cannot be used. {survey.first_bad}")


def _configure(files: list[str], model: str | None, assignments: list[str]) -> "Config":
    from rollbook import settings
    from rollbook.schemas.config import parse_config

    given = settings.from_assignments(assignments) | ({"model": model} if model else {})
    if len(files) == 1 and files[0].endswith(".toml"):
        base = settings.from_file(Path(files[0]))
    else:
        base = settings.anchored({"prompts.path": files}, Path.cwd())
    config = parse_config({"model": _NO_MODEL} | base | settings.anchored(given, Path.cwd()))
    if not config.prompts.path:
        raise InputError("config key prompts.path is not set, so there is nothing to show")
    return config


def _intake(config: "Config") -> "Intake":
    from rollbook.consumers.models.source import preview
    from rollbook.producers.intake import Intake
    from rollbook.schemas.manifest import FORMAT, Manifest

    tokenizer, facts = preview(config.model, config.prompts)
    return Intake(tokenizer, Manifest(FORMAT, "", config, facts, None, needs_label=False))


def _shown(row: "Row", config: "Config", intake: "Intake | None", survey: "Survey", metadata: bool) -> dict[str, Any]:
    from rollbook.producers.fields import extract
    from rollbook.producers.intake import stored

    fields = extract(row.read(), config.prompts)
    stored(fields)
    shown: dict[str, Any] = {"prompt": fields.prompt, "label": fields.label}
    if fields.tools:
        shown["tools"] = fields.tools
    if intake:
        text, tokens = intake.render(fields)
        shown |= {"rendered": text, "tokens": len(tokens)}
    survey.add(row, fields)
    return shown | {"origin": row.origin, "metadata": fields.metadata} if metadata else shown


def _plain(origin: str, shown: dict[str, Any]) -> str:
    rest = (f"{key} {as_json_text(value)}" for key, value in shown.items() if key not in ("prompt", "origin"))
    return "  ".join([origin, as_json_text(shown["prompt"]), *rest])

"""The command that shows a prompt file as it will be read."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from rollbook.cli.options import AsJson, Assignments, as_json_text
from rollbook.schemas.errors import InputError, printable

app = typer.Typer()


@app.command()
def prompts(
    file: Annotated[Path, Argument(help="JSONL or Parquet.", show_default=False)],
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Show a file's prompts and labels as they will be read."""
    from rollbook import settings
    from rollbook.producers.fields import extract
    from rollbook.producers.files import PromptFile
    from rollbook.schemas.config import parse_config

    config = parse_config({"model": "none"} | settings.from_assignments(assignments or [])).prompts
    rows, errors = 0, []
    for row in PromptFile(file).in_order():
        rows += 1
        try:
            prompt, label, *_ = extract(row.read(), config)
        except InputError as error:
            errors.append(f"{row.origin}: {error}")
        else:
            plain = f"{row.origin}  {as_json_text(prompt)}  label {as_json_text(label)}"
            print(as_json_text({"prompt": prompt, "label": label}) if as_json else printable(plain))
    if errors or not rows:
        raise InputError(f"{len(errors)} of {rows} rows cannot be used. {errors[0]}" if rows else f"{file} has no rows")

"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run's folder.", show_default=False)]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

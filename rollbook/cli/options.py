"""Arguments that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

RunArgument = Annotated[
    str, Argument(metavar="RUN", help="The run's folder, or s3://BUCKET/PREFIX.", show_default=False)
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def as_json_text(value: Any) -> str:
    import msgspec

    return msgspec.json.encode(value).decode()

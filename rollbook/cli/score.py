"""The command that tries a reward on a file of answers."""

import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rollbook.cli.options import Assignments, as_json_text
from rollbook.schemas.errors import InputError, printable

if TYPE_CHECKING:
    from rollbook.consumers.rewards.answers import Keys
    from rollbook.schemas.config import Config

app = typer.Typer()
_OUTAGE_SECONDS = 15.0  # someone is waiting at a terminal


@app.command()
def score(
    file: Annotated[
        Path, Argument(help='JSONL of {"response", "label"}, or - for standard input.', show_default=False)
    ],
    reward: Annotated[
        str | None, Option(metavar="NAME", help="A built-in reward, MODULE:FUNCTION, FILE.py:FUNCTION or a URL.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="CONFIG.toml", help="Use this config's reward.")] = None,
    response_key: Annotated[str, Option(metavar="KEY", help="A dot goes into an object.")] = "response",
    label_key: Annotated[str, Option(metavar="KEY", help="A dot goes into an object.")] = "label",
    details: Annotated[bool, Option("--details", help="Also print each reward's parts and extras.")] = False,
    assignments: Assignments = None,
) -> None:
    """Score a file of answers, and print a line for each: {"reward": x} or {"error": why}."""
    import asyncio

    from rollbook import settings
    from rollbook.consumers.rewards.answers import Keys
    from rollbook.schemas.config import parse_config

    named = {"reward.name": reward, "reward.parts": None, "reward.url": None} if reward else {}
    given = settings.anchored(named | settings.from_assignments(assignments or []), Path.cwd())
    defaults = {"model": "none", "reward.outage_seconds": _OUTAGE_SECONDS}
    parsed = parse_config(defaults | (settings.from_file(config) if config else {}) | given)
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as lines:
        asyncio.run(_score(lines, str(file), Keys(response_key, label_key), parsed, details))


async def _score(file: IO[bytes], name: str, keys: "Keys", config: "Config", details: bool) -> None:
    from contextlib import aclosing

    import msgspec

    from rollbook.consumers.rewards.answers import grade
    from rollbook.consumers.rewards.pool import reward_pool

    waited = False

    def watch(outage: str | None) -> None:
        nonlocal waited
        if outage and not waited:
            waited = True
            print(printable(f"waiting for the reward service: {outage}"), file=sys.stderr)

    rows = scored = unreadable = 0
    total, first_error = 0.0, None
    async with (
        reward_pool(config.reward, max_new_tokens=config.rollout.max_new_tokens, sandbox=config.sandbox) as pool,
        aclosing(grade(file, keys, pool, watch)) as results,
    ):
        async for it in results:
            line: dict[str, Any] = {"error": it.error} if it.reward is None else {"reward": it.reward}
            print(as_json_text(line | (msgspec.json.decode(it.details) if details else {})))
            rows, scored, unreadable = rows + 1, scored + (it.reward is not None), unreadable + (not it.readable)
            total, first_error = total + (it.reward or 0.0), first_error or it.error
    if unreadable == rows:
        raise InputError(f"no row of {name} can be read; {first_error}" if rows else f"{name} has no rows")
    if sys.stderr.isatty() or scored < rows:
        mean = f", mean reward {total / scored:.4g}" if scored else ""
        print(f"{scored} of {rows} rows scored{mean}", file=sys.stderr)

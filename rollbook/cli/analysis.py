"""Commands that answer questions from a run's archive."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollbook.cli.options import RunArgument
from rollbook.schemas.errors import printable

app = typer.Typer()
Where = Annotated[str | None, Option(help='A condition in SQL, such as "reward > 0 AND step >= 10".')]
_SHOWN_ROWS = 100


@app.command()
def sql(
    run: RunArgument,
    query: Annotated[str, Argument(help="Over samples, tasks, steps, versions and evaluations.", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print every row, as JSON lines.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print every row, as CSV.")] = False,
    out: Annotated[Path | None, Option(help="Write every row to a .parquet, .jsonl or .csv file.")] = None,
) -> None:
    """Query a run."""
    import polars as pl

    from rollbook.archive import Archive
    from rollbook.consumers.analysis import export, queries

    frame = Archive(run).sql(query)
    with queries.explained():
        if out:
            print(printable(f"Wrote {export.export(frame, out)} rows to {out}"))
        elif as_json or as_csv:
            (export.write_jsonl if as_json else export.write_csv)(frame, sys.stdout.buffer)
        else:
            rows = frame.head(_SHOWN_ROWS + 1).collect()
            plain = {"tbl_hide_dataframe_shape": True, "tbl_hide_column_data_types": True}
            with pl.Config(tbl_rows=-1, tbl_cols=-1, fmt_str_lengths=80, tbl_width_chars=200, **plain):  # type: ignore[arg-type]
                print(printable(str(rows.head(_SHOWN_ROWS))))
            if len(rows) > _SHOWN_ROWS:
                print(f"These are the first {_SHOWN_ROWS} rows; --json, --csv and --out give all.")


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, Argument(help="A .parquet, .jsonl or .csv file.", show_default=False)],
    table: Annotated[str, Option(help="samples, tasks, steps, versions or evaluations.")] = "samples",
    where: Where = None,
    columns: Annotated[str | None, Option(help="Their names, with commas between.")] = None,
    best: Annotated[bool, Option("--best", help="Only each prompt's best finished sample.")] = False,
    chat: Annotated[bool, Option("--chat", help="As `messages`, for fine-tuning.")] = False,
) -> None:
    """Write a run's samples, or another of its tables, to a file."""
    from rollbook.archive import Archive

    chosen = columns.replace(",", " ").split() if columns else None
    rows = Archive(run).export(out, table=table, where=where, columns=chosen, best=best, chat=chat)
    print(printable(f"Wrote {rows} rows to {out}"))


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Several are compared.", show_default=False)],
    out: Annotated[Path, Option("--out", "-o", help="The page.")] = Path("report.html"),
    groups: Annotated[int, Option(min=0, help="The most groups of each run for the page's browser.")] = 300,
    where: Where = None,
) -> None:
    """Write one HTML page about some runs."""
    from rollbook.archive import Archive

    first, *others = map(Archive, runs)
    first.report(out, *others, groups=groups, where=where)
    print(printable(f"Wrote {out}"))

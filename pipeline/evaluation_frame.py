"""A run's finished evaluations as a Polars frame, worked out from its samples."""

import msgspec
import polars as pl

from rollbook.pipeline import tallies
from rollbook.pipeline.tallies import Tally
from rollbook.schemas.records import Scoring

_COUNTS = ("step", "version", "prompts", "dead", "samples", "errors")
_MEASURED = pl.col("task_id").str.starts_with(tallies.PREFIX)
_SOURCE = pl.col("task_id").str.replace(r":\d+$", "").alias("source")


def evaluations(tasks: pl.LazyFrame, samples: pl.LazyFrame, scoring: Scoring) -> pl.LazyFrame:
    """A row for each set and step. On a live run, `samples` must have been opened no earlier than `tasks`.

    An unfinished evaluation is left out, since the prompts that finish first are not a fair sample.
    """
    found = {}
    sources = tasks.filter(_MEASURED).group_by(_SOURCE).agg(prompts=pl.len(), dead=(pl.col("fate") == "dead").sum())
    for source, prompts, dead in sources.collect().iter_rows():
        found[source] = Tally(*tallies.name_and_step(source), None, prompts, scoring, dead=dead)
    groups = (
        samples.filter(_MEASURED)
        .select("task_id", "rollout", "reward", version=pl.col("versions").list.first())
        .unique(["task_id", "rollout"], maintain_order=True)
        .group_by("task_id", maintain_order=True)
        .agg("reward", pl.col("version").max())
        .select(_SOURCE, "reward", "version")
    )
    for source, rewards, version in groups.collect().iter_rows():
        if tally := found.get(source):
            tally.version = version
            tally.add(rewards)
    results = [tally.result() for tally in found.values() if not tally.left]
    rows = [{**msgspec.structs.asdict(it), **{f"pass@{k}": it.pass_at[k] for k in scoring.k}} for it in results]
    figures = ["reward", *(f"pass@{k}" for k in scoring.k)]
    schema = {"name": pl.String(), **dict.fromkeys(_COUNTS, pl.Int64()), **dict.fromkeys(figures, pl.Float64())}
    return pl.LazyFrame({name: [row[name] for row in rows] for name in schema}, schema=schema).sort("step", "name")

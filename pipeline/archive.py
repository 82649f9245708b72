"""A moment of a run as lazy Polars frames. A query reads only the columns, and where it can the rows, that it needs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, get_args

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars.io.plugins import register_io_source

from rollbook.pipeline import moment
from rollbook.pipeline.accounts import Account
from rollbook.pipeline.moment import Moment
from rollbook.pipeline.tables import Table
from rollbook.schemas import tables
from rollbook.schemas.records import Metrics, Version

SAMPLES = pl.Schema(
    {
        "task_id": pl.String(),
        "sample_index": pl.Int32(),
        "rollout": pl.Int32(),
        "prompt_tokens": pl.List(pl.Int32),
        "tokens": pl.List(pl.Int32),
        "logprobs": pl.List(pl.Float32),
        "loss_mask": pl.List(pl.Boolean),
        "versions": pl.List(pl.Int32),
        "length": pl.Int32(),
        "reward": pl.Float64(),
        "finish_reason": pl.String(),
        "fate": pl.String(),
        "step": pl.Int64(),
        "lag": pl.Int64(),
        **dict.fromkeys(["reason", "error", "text", "prompt", "label", "metadata", "details", "origin"], pl.String()),
        **dict.fromkeys(["messages", "episode"], pl.String()),
        "seed": pl.Int64(),
        "sequence": pl.Int64(),
        "generate_seconds": pl.Float32(),
        "reward_seconds": pl.Float32(),
        "routed_experts": pl.List(pl.List(pl.Int16)),
    }
)
_TASKS = ("task_id", "fate", "reason", "step", "leases", "origin", "sequence")
_SPANS = {"loss_mask": ("mask_spans", "trained"), "versions": ("version_spans", "version")}
_FIRST_OF = {"prompt_tokens": ("own_prompt", "prompt_tokens"), "rollout": ("rollout", "sample_index")}
_SOURCES = {name: (spans,) for name, (spans, _) in _SPANS.items()} | {"text": ("text", "tokens")} | _FIRST_OF
_BULKY = {"text", "prompt", "label", "metadata", "details", "messages", "episode"}
_BULKY |= {name for name, it in SAMPLES.items() if it.is_nested()}
_KINDS = {int: pl.Int64(), float: pl.Float64(), bool: pl.Boolean()}
_VERSIONS = {
    **dict.fromkeys(["version", "step", "delta_bytes", "anchor_bytes", "whole_bytes"], pl.Int64()),
    "hash": pl.String(),
}
_METRICS = {it.name: _KINDS[(*get_args(it.type), it.type)[0]] for it in msgspec.structs.fields(Metrics)}
_Finish = Callable[[pa.Table], pa.Table]


def tasks(now: Moment) -> pl.LazyFrame:
    """In order of submission."""

    def frames() -> Iterator[pl.DataFrame]:
        for entry in now.entries:
            yield pl.DataFrame(Table(now.store, entry).read(tables.OF_TASK)).filter(sample_index=0).drop("sample_index")
        yield _fates(list(now.accounts.tasks.values()))

    schema = _fates([]).select(_TASKS).schema
    return pl.defer(lambda: pl.concat(frames()).sort("number").select(_TASKS), schema=schema)


def versions(published: Sequence[Version]) -> pl.LazyFrame:
    return pl.LazyFrame([_describe(version) for version in published], schema=_VERSIONS)


def steps(published: Sequence[Version]) -> pl.LazyFrame:
    """A row for each step that was published, with its last version."""
    last = {version.step: version for version in published if version.step}
    rows = [_describe(it) | (msgspec.structs.asdict(it.metrics) if it.metrics else {}) for it in last.values()]
    return pl.LazyFrame(rows, schema={"step": pl.Int64()} | _VERSIONS | _METRICS)


def samples(now: Moment) -> pl.LazyFrame:
    return register_io_source(partial(_scan, now), schema=SAMPLES)


def _describe(version: Version) -> dict[str, Any]:
    sizes = (stored and stored.size for stored in (version.delta, version.anchor))
    return dict(zip(_VERSIONS, (version.id, version.step, *sizes, version.size, version.hash), strict=True))


def _fates(accounts: Sequence[Account]) -> pl.DataFrame:
    return pl.DataFrame(moment.fates(accounts)).insert_column(
        0, pl.Series("task_id", [it.task for it in accounts], pl.String)
    )


def _scan(
    now: Moment, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, batch_size: int | None
) -> Iterator[pl.DataFrame]:
    columns = list(SAMPLES) if columns is None else columns
    tested = set(predicate.meta.root_names()) if predicate is not None else set()
    needed = [name for name in SAMPLES if name in {"sample_index", *columns, *tested}]
    stored = list(dict.fromkeys(source for name in needed for source in _SOURCES.get(name, (name,))))
    # Polars pushes a limit down only where it comes before the filter, so with a limit no row may be passed over.
    early = predicate if limit is None and tested and not tested & _BULKY and _BULKY.intersection(needed) else None
    for rows in _stored_rows(now, stored, early, limit):
        frame = pl.DataFrame([_column(rows, name) for name in needed])
        if limit is not None:
            frame = frame.head(limit)
            limit -= len(frame)
        yield (frame if predicate is None else frame.filter(predicate)).select(columns)
        if limit == 0:
            return


def _stored_rows(now: Moment, columns: list[str], early: pl.Expr | None, limit: int | None) -> Iterator[pa.Table]:
    """`early` is a test on small columns, which spares reading the bulky ones of rows that fail it."""
    tested = list(set(early.meta.root_names())) if early is not None else []
    early = None if "rollout" in tested else early  # it is not stored as it is shown
    for table in now.tables():
        if not _BULKY.union(spans for spans, _ in _SPANS.values()).intersection(columns):
            yield table.read(columns)
            continue
        if early is None:
            parts = table.parts(columns)
        else:
            parts = table.pick(columns, _passing(pl.DataFrame(table.read(tested)), early))
        for rows in (part.slice(0, limit) for part in parts):
            yield table.with_texts(rows) if "text" in columns else rows
    accepted = now.accounts.with_groups()
    if early is not None and {"task_id", *tables.FATE.names}.issuperset(tested):
        accepted = [accepted[index] for index in np.flatnonzero(_passing(_fates(accepted), early))]
    for chunk in moment.chunks(accepted):
        yield moment.rows(now.store, chunk, columns)


def _passing(frame: pl.DataFrame, test: pl.Expr) -> Any:
    return frame.select(test.fill_null(False)).to_series().to_numpy()


def _column(rows: pa.Table, name: str) -> pl.Series:
    if name in _SPANS:
        values = _expand(rows[_SPANS[name][0]].combine_chunks(), _SPANS[name][1])
    elif name in _FIRST_OF:
        own, usual = (rows[source] for source in _FIRST_OF[name])
        values = usual if own.null_count == len(own) else pc.coalesce(own, usual)
    else:
        values = rows[name]
    return pl.Series(name, values).cast(SAMPLES[name])


def _expand(spans: pa.Array, field: str) -> pa.Array:
    """Lists of spans as lists with a value for each token."""
    flat, offsets = spans.flatten(), spans.offsets.to_numpy()
    lengths = flat.field("length").to_numpy()
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    values = np.repeat(flat.field(field).to_numpy(zero_copy_only=False), lengths)
    return pa.LargeListArray.from_arrays(ends[offsets - offsets[0]], values)

"""A run's tasks, samples and steps as Polars frames. They read the journal once, so each is one moment of the run."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from rollbook.infra.store import Store
from rollbook.pipeline import packs
from rollbook.pipeline.accounts import Account, Accounts
from rollbook.schemas.records import Version

_CHUNK_TOKENS = 1 << 21
_CHUNK_GROUPS = 4096
SAMPLES = pl.Schema(
    {
        "task_id": pl.String(),
        "sample_index": pl.Int32(),
        "prompt_tokens": pl.List(pl.Int32),
        "tokens": pl.List(pl.Int32),
        "logprobs": pl.List(pl.Float32),
        "loss_mask": pl.List(pl.Boolean),
        "versions": pl.List(pl.Int32),
        "reward": pl.Float64(),
        "finish_reason": pl.String(),
        "fate": pl.String(),
        "step": pl.Int64(),
        "lag": pl.Int64(),
        "reason": pl.String(),
        "text": pl.String(),
        "prompt": pl.String(),
        "label": pl.String(),
        "metadata": pl.String(),
        "origin": pl.String(),
        "seed": pl.Int64(),
        "sequence": pl.Int64(),
        "routed_experts": pl.List(pl.List(pl.Int16)),
    }
)
_TASKS = {name: SAMPLES.get(name, pl.Int64()) for name in ("task_id", "fate", "reason", "step", "leases", "origin")}
_STEPS = {
    **dict.fromkeys(["step", "version", "samples", "tokens", "delta_bytes", "anchor_bytes", "whole_bytes"], pl.Int64()),
    **dict.fromkeys(["reward", "lag", "loss", "clip_fraction", "mismatch", "gradient_norm", "seconds"], pl.Float64()),
    "skipped": pl.Boolean(),
    "hash": pl.String(),
}
_SPANS = {"loss_mask": ("mask_spans", "trained"), "versions": ("version_spans", "version")}


def tasks(accounts: Accounts) -> pl.LazyFrame:
    rows = [(a.task, a.fate, a.reason, a.step, a.leases, a.origin) for a in accounts.tasks.values()]
    return pl.LazyFrame(rows, schema=_TASKS, orient="row")


def steps(versions: Sequence[Version]) -> pl.LazyFrame:
    """A row for each step that was published, with its last version."""
    rows = {
        version.step: {
            "step": version.step,
            "version": version.id,
            "hash": version.hash,
            "delta_bytes": version.delta.size if version.delta else None,
            "anchor_bytes": version.anchor.size if version.anchor else None,
            "whole_bytes": version.size,
            **(msgspec.structs.asdict(version.metrics) if version.metrics else {}),
        }
        for version in versions
        if version.step
    }
    return pl.LazyFrame(list(rows.values()), schema=_STEPS)


def samples(store: Store, accounts: Accounts) -> pl.LazyFrame:
    return register_io_source(partial(_scan, store, accounts.accepted), schema=SAMPLES)


def _scan(
    store: Store,
    accepted: list[Account],
    columns: list[str] | None,
    predicate: pl.Expr | None,
    limit: int | None,
    batch_size: int | None,
) -> Iterator[pl.DataFrame]:
    columns = list(SAMPLES) if columns is None else columns
    needed = {"sample_index", *columns, *(predicate.meta.root_names() if predicate is not None else ())}
    for chunk in _chunks(accepted):
        frame = _read(store, chunk, [name for name in SAMPLES if name in needed])
        if limit is not None:  # Polars pushes a limit down only where it comes before the filter
            frame = frame.head(limit)
            limit -= len(frame)
        yield (frame if predicate is None else frame.filter(predicate)).select(columns)
        if limit == 0:
            return


def _chunks(accepted: list[Account]) -> Iterator[list[Account]]:
    chunk: list[Account] = []
    tokens = 0
    for account in accepted:
        assert account.group
        chunk.append(account)
        tokens += account.group.tokens
        if tokens >= _CHUNK_TOKENS or len(chunk) >= _CHUNK_GROUPS:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def _read(store: Store, chunk: list[Account], columns: list[str]) -> pl.DataFrame:
    groups = packs.gather(store, [account.group for account in chunk if account.group])
    nested = groups.column("samples")
    fields, owners = nested.flatten(), nested.value_parent_indices()
    fates = pa.table(
        {
            "fate": [a.fate for a in chunk],
            "step": [a.step for a in chunk],
            "lag": [a.step - 1 - a.group.since if a.step and a.group else None for a in chunk],
            "reason": [a.reason for a in chunk],
            "origin": [a.origin for a in chunk],
            "sequence": [a.sequence for a in chunk],
        }
    )

    def column(name: str) -> Any:
        if name in _SPANS:
            return _expand(fields.field(_SPANS[name][0]), _SPANS[name][1])
        if name in fields.type.names:
            return fields.field(name)
        return (fates if name in fates.column_names else groups).column(name).take(owners)

    return pl.DataFrame([pl.Series(name, column(name)).cast(SAMPLES[name]) for name in columns])


def _expand(spans: pa.Array, field: str) -> pa.Array:
    """Lists of spans as lists with a value for each token."""
    flat, offsets = spans.flatten(), spans.offsets.to_numpy()
    lengths = flat.field("length").to_numpy()
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    values = np.repeat(flat.field(field).to_numpy(zero_copy_only=False), lengths)
    return pa.LargeListArray.from_arrays(ends[offsets - offsets[0]], values)

"""Samples in flat form, a row for each, with their task's fate: the layout of compacted files."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook.schemas import samples

FORMAT = "1"
FORMAT_KEY = b"rollbook.table"
_SAMPLE = samples.SCHEMA.field("samples").type.value_type
_OF_GROUP = [field for field in samples.SCHEMA if field.name != "samples"]
FATE = pa.schema(
    [
        *((name, pa.large_string()) for name in ("fate", "reason", "origin")),
        *((name, pa.int64()) for name in ("step", "lag", "sequence", "number", "leases")),
    ]
)
SCHEMA = pa.schema([*_OF_GROUP, *_SAMPLE, ("length", pa.int32()), *FATE], metadata={FORMAT_KEY: FORMAT})
OF_TASK = ("task_id", "sample_index", *FATE.names)  # all that stays of a sample that is dropped
PACKED = (*(field.name for field in _OF_GROUP), *_SAMPLE.names)


def flatten(groups: pa.RecordBatch, fates: pa.Table, columns: Collection[str]) -> pa.Table:
    """These columns of a pack's rows, given a row of `FATE` for each."""
    nested = groups.column("samples")
    fields, owners = nested.flatten(), pc.list_parent_indices(nested)

    def column(name: str) -> pa.Array:
        if name == "length":
            return pc.list_value_length(fields.field("tokens")).cast(pa.int32())
        if name in _SAMPLE.names:
            return fields.field(name)
        return (fates if name in FATE.names else groups).column(name).take(owners)

    return pa.table({name: column(name) for name in columns})


def regroup(rows: pa.Table) -> pa.RecordBatch:
    """Whole groups' `PACKED` columns as a pack's rows."""
    starts = np.flatnonzero(rows["sample_index"].to_numpy() == 0)
    fields = [rows[field.name].combine_chunks().cast(field.type) for field in _SAMPLE]
    nested = pa.LargeListArray.from_arrays(
        np.append(starts, len(rows)), pa.StructArray.from_arrays(fields, type=_SAMPLE)
    )
    columns = [rows[field.name].take(starts).combine_chunks().cast(field.type) for field in _OF_GROUP]
    return pa.record_batch([*columns, nested], schema=samples.SCHEMA)

"""Tables: Parquet files of settled samples. No byte of one is decoded before it has matched its hash.

Each column chunk has a hash of its own, so a query reads and checks only the columns that it needs. A sample's text is
left out where its tokens decode to exactly that.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import catalogue, texts
from rollbook.pipeline.catalogue import Entry
from rollbook.schemas import tables
from rollbook.schemas.errors import DamagedError, InputError, check_format

FOLDER, TASKS_FOLDER = "tables", "tasks"
_REPEATING = ["task_id", "finish_reason", "fate", "reason"]
_ENCODINGS = {"logprobs.list.element": "BYTE_STREAM_SPLIT"} | dict.fromkeys(
    ("sequence", "number"), "DELTA_BINARY_PACKED"
)
_LEVEL = 9
_FEW_COLUMNS, _BATCH_ROWS = 4, 256


def serialise(parts: Iterable[pa.Table], schema: pa.Schema) -> memoryview:
    """A file with a row group for each part."""
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": _REPEATING, "column_encoding": _ENCODINGS, "write_statistics": ["step", "sequence"]}
    with pq.ParquetWriter(sink, schema, compression="zstd", compression_level=_LEVEL, **options) as writer:
        for part in parts:
            writer.write_table(part.cast(schema), row_group_size=len(part))
    return memoryview(sink.getvalue()).cast("B")


def without_texts(rows: pa.Table, decoder: texts.Decoder) -> pa.Table:
    derived = pc.equal(rows["text"], decoder.column(rows["tokens"]))
    return rows.set_column(rows.column_names.index("text"), "text", pc.if_else(derived, None, rows["text"]))


def hashes(data: memoryview) -> tuple[str, bytes]:
    """Of the footer, and of each column chunk."""
    metadata = pq.read_metadata(pa.BufferReader(data))
    chunks = (
        metadata.row_group(g).column(c) for g in range(metadata.num_row_groups) for c in range(metadata.num_columns)
    )
    return _footer_hash(data), b"".join(_chunk_hash(data, chunk) for chunk in chunks)


class Table:
    def __init__(self, store: Store, entry: Entry) -> None:
        try:
            self._data = store.get(entry.file)
        except MissingError:  # its samples may just have been dropped
            entry = catalogue.read_entry(store, entry.first)
            self._data = store.get(entry.file)
        self._store, self.entry = store, entry
        if len(self._data) != entry.size or _footer_hash(self._data) != entry.footer_hash:
            raise DamagedError(f"{entry.file} does not match its hash")
        self._file = pq.ParquetFile(pa.BufferReader(self._data), pre_buffer=False)
        metadata = self._file.metadata
        check_format(entry.file, metadata.metadata.get(tables.FORMAT_KEY, b"none").decode(), tables.FORMAT)
        self._leaves = [metadata.schema.column(leaf).path.partition(".")[0] for leaf in range(metadata.num_columns)]
        self.sizes = [metadata.row_group(part).num_rows for part in range(metadata.num_row_groups)]

    def read(self, columns: Collection[str], parts: Sequence[int] | None = None) -> pa.Table:
        """Columns of some row groups, or of all. Texts that were left out are null."""
        parts = range(len(self.sizes)) if parts is None else parts
        self.verify(columns, parts)
        return self._file.read_row_groups(list(parts), list(columns), use_threads=len(columns) > _FEW_COLUMNS)

    def pick(self, columns: Collection[str], mask: NDArray[np.bool_]) -> Iterator[pa.Table]:
        """The rows that `mask` marks. A row group is decoded a little at a time, and only as far as it must be."""
        for part, marks in enumerate(np.split(mask, np.cumsum(self.sizes)[:-1])):
            if marks.sum() > _BATCH_ROWS:
                yield self.read(columns, [part]).filter(marks)
            elif marks.any():
                self.verify(columns, [part])
                batches = self._file.iter_batches(_BATCH_ROWS, [part], list(columns), use_threads=False)
                starts = range(0, np.flatnonzero(marks)[-1] + 1, _BATCH_ROWS)
                rows = [batch.filter(marks[at : at + len(batch)]) for at, batch in zip(starts, batches, strict=False)]
                yield pa.Table.from_batches(rows)

    def with_texts(self, rows: pa.Table) -> pa.Table:
        if not self.entry.tokenizer_hash or not rows["text"].null_count:
            return rows
        decoded = texts.decoder_with_hash(self._store, self.entry.tokenizer_hash).column(rows["tokens"])
        return rows.set_column(rows.column_names.index("text"), "text", pc.coalesce(rows["text"], decoded))

    def parts(self, columns: Collection[str]) -> Iterator[pa.Table]:
        return (self.read(columns, [part]) for part in range(len(self.sizes)))

    def groups(self, tasks: pa.Array) -> pa.RecordBatch | None:
        """Those of the tasks that it holds, as a pack's rows."""
        found = pc.is_in(self.read(["task_id"])["task_id"], tasks).to_numpy()
        pieces = list(self.pick(tables.PACKED, found))
        return tables.regroup(self.with_texts(pa.concat_tables(pieces))) if pieces else None

    def verify(self, columns: Collection[str], parts: Iterable[int]) -> None:
        if self.entry.dropped and not set(columns) <= set(tables.OF_TASK):
            raise InputError(f"the samples up to step {self.entry.last_step} were dropped under retention.sample_steps")
        leaves = [leaf for leaf, name in enumerate(self._leaves) if name in columns]
        for part in parts:
            group = self._file.metadata.row_group(part)
            for leaf in leaves:
                at = 8 * (part * len(self._leaves) + leaf)
                if _chunk_hash(self._data, group.column(leaf)) != self.entry.chunk_hashes[at : at + 8]:
                    raise DamagedError(f"{self.entry.file} does not match its hash")


def _footer_hash(data: memoryview) -> str:
    hash = xxhash.xxh3_128(data[:4])
    hash.update(data[-8 - int.from_bytes(data[-8:-4], "little") :])
    return hash.hexdigest()


def _chunk_hash(data: memoryview, chunk: pq.ColumnChunkMetaData) -> bytes:
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return xxhash.xxh3_64_digest(data[start : start + chunk.total_compressed_size])

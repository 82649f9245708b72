"""A frame as a Parquet, JSONL or CSV file, which appears whole or not at all. Rows are streamed."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import polars as pl

from rollbook.consumers.analysis.queries import explained
from rollbook.infra.store import FileStore
from rollbook.pipeline import tallies
from rollbook.schemas.errors import InputError
from rollbook.schemas.messages import as_messages

SUFFIXES = (".parquet", ".jsonl", ".csv")
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^-?\d+(\.\d+)?$"
_BATCH_ROWS = 4096
_MESSAGE: dict[str, Any] = {"role": pl.String, "content": pl.String}
_CALL = pl.Struct(
    {"id": pl.String, "type": pl.String, "function": pl.Struct({"name": pl.String, "arguments": pl.String})}
)
_OF_TURNS: dict[str, Any] = {"reasoning_content": pl.String, "tool_calls": pl.List(_CALL), "tool_call_id": pl.String}


def export(frame: pl.LazyFrame, out: Path) -> int:
    """Returns how many rows it wrote."""
    if (suffix := out.suffix.lower()) not in SUFFIXES:
        raise InputError(f"{out} must end in {', '.join(SUFFIXES)}")
    with explained(), FileStore(out.absolute().parent).staging(out.name) as staged:
        if suffix == ".parquet":
            frame.sink_parquet(staged, row_group_size=_BATCH_ROWS)
            return int(pl.scan_parquet(staged, glob=False).select(pl.len()).collect().item())
        with staged.open("wb") as file:
            return write_csv(frame, file, mark=True) if suffix == ".csv" else write_jsonl(frame, file)


def write_jsonl(frame: pl.LazyFrame, file: IO[bytes]) -> int:
    rows = 0
    for batch in _batches(frame):
        file.write(batch.write_ndjson().encode())
        rows += len(batch)
    return rows


def write_csv(frame: pl.LazyFrame, file: IO[bytes], *, mark: bool = False) -> int:
    """Lists become JSON, and text that a spreadsheet would run gets an apostrophe. The `mark` tells one it is UTF-8."""
    schema, rows = frame.collect_schema(), 0
    frame = frame.select(_cell(name, kind) for name, kind in schema.items())
    file.write(pl.DataFrame(schema=schema.names()).write_csv().encode("utf-8-sig" if mark else "utf-8"))
    for batch in _batches(frame):
        file.write(batch.write_csv(include_header=False).encode())
        rows += len(batch)
    return rows


def best(samples: pl.LazyFrame) -> pl.LazyFrame:
    """For each distinct prompt, the finished sample with the highest reward, and of those the shortest.

    Of an episode that branched, only the last sample holds the answer.
    """
    keys = ["sequence", "sample_index"]
    hashes = [pl.col("prompt").hash(seed).alias(f"{seed}") for seed in (0, 1)]
    ranked = samples.filter(pl.col("reward").is_not_null())
    ranked = ranked.filter(~pl.col("task_id").str.starts_with(tallies.PREFIX))  # they must not be trained on
    found = ranked.select(*keys, "rollout", "reward", "length", "finish_reason", *hashes).collect(engine="streaming")
    found = found.filter(
        pl.col("sample_index") == pl.max("sample_index").over("sequence", "rollout"), finish_reason="stop"
    )
    order = found.sort("reward", "length", *keys, descending=[True, False, False, False])
    chosen = order.unique(["0", "1"], keep="first").select(_key()).to_series()
    return samples.filter(_key().is_in(chosen.implode()))


def conversations(samples: pl.LazyFrame) -> pl.LazyFrame:
    """A fine-tuning set: the prompt's messages and then the sample as the assistant's, or an episode's turns."""
    [(has_turns,)] = samples.select(pl.col("messages").is_not_null().any()).collect(engine="streaming").rows()
    kind = pl.List(pl.Struct(_MESSAGE | _OF_TURNS if has_turns else _MESSAGE))

    def convert(rows: pl.Series) -> pl.Series:
        found = [_turns(row["messages"]) if row["messages"] else _messages(row["prompt"], row["text"]) for row in rows]
        return pl.Series(found, dtype=kind)

    messages = pl.struct("prompt", "text", "messages").map_batches(convert, kind, is_elementwise=True)
    samples = samples.filter(pl.col("finish_reason").is_not_null())  # or else its episode failed before any reply
    return samples.select(messages.alias("messages"), "reward", "task_id")


def _turns(messages: str) -> list[dict[str, Any]]:
    """A call's arguments are JSON text, as in OpenAI's format."""
    found = msgspec.json.decode(messages)
    for call in (call for message in found for call in message.get("tool_calls") or ()):
        call["function"]["arguments"] = msgspec.json.encode(call["function"]["arguments"]).decode()
    return [{name: message.get(name) for name in _MESSAGE | _OF_TURNS} for message in found]


def _messages(prompt: str, reply: str) -> list[dict[str, Any]]:
    given = msgspec.json.decode(prompt)
    if given is None:
        raise InputError("these samples were stored without their prompts' text, so they make no conversations")
    return [
        *({"role": it["role"], "content": _text(it.get("content"))} for it in as_messages(given)),
        {"role": "assistant", "content": reply},
    ]


def _text(content: Any) -> str:
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content or "")


def _key() -> pl.Expr:
    return pl.col("sequence") * 65_536 + pl.col("sample_index")


def _batches(frame: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    return iter(frame.collect_batches(chunk_size=_BATCH_ROWS))


def _cell(name: str, kind: pl.DataType) -> pl.Expr:
    column = pl.col(name)
    if kind.is_nested():
        return (
            pl.struct(v=column)
            .struct.json_encode()
            .str.strip_prefix('{"v":')
            .str.strip_suffix("}")
            .replace("null", None)
            .alias(name)
        )
    if kind == pl.String:
        risky = column.str.contains(_FORMULA) & ~column.str.contains(_NUMBER)
        return pl.when(risky).then("'" + column).otherwise(column).alias(name)
    return column

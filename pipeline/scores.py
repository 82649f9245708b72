"""Further rewards for stored samples, in named sets beside the archive, which is never changed.

A set is a chain of Parquet files, each for a run of groups and named by that run and its own hash.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import polars as pl
import xxhash
from msgspec import Struct

from rollbook.infra.store import MissingError, Store, names
from rollbook.schemas.config.rollout import RewardConfig
from rollbook.schemas.errors import DamagedError, InputError, check_format

FORMAT = 1
FOLDER = "scores"
NAME = re.compile(r"[A-Za-z0-9_]{1,64}")
SCHEMA = pl.Schema(
    {
        "sequence": pl.Int64(),
        "task_id": pl.String(),
        "sample_index": pl.Int32(),
        "reward": pl.Float64(),
        "error": pl.String(),
        "details": pl.String(),
    }
)
_PART = re.compile(r".*/(\d{12})-(\d{12})-(\w{32})\.parquet")


class Recipe(Struct, frozen=True):
    format: int
    reward: RewardConfig
    code: str  # a hash of the reward's own files


class Part(NamedTuple):
    name: str
    end: int
    hash: str


def sets(store: Store) -> list[str]:
    return [name.split("/")[1] for name in names(store, FOLDER) if name.endswith("/reward.json")]


def recipe(store: Store, name: str) -> Recipe:
    try:
        found = msgspec.json.decode(store.get(f"{FOLDER}/{name}/reward.json"), type=Recipe)
    except MissingError:
        raise InputError(f"there are no scores named {name}; the run has {', '.join(sets(store)) or 'none'}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{FOLDER}/{name}/reward.json cannot be read: {error}") from None
    check_format(f"{FOLDER}/{name}", found.format, FORMAT)
    return found


def begin(store: Store, name: str, made: Recipe) -> None:
    store.put(f"{FOLDER}/{name}/reward.json", [msgspec.json.format(msgspec.json.encode(made))], exclusive=True)


def parts(store: Store, name: str) -> list[Part]:
    """The chain from the first group on. A file that overlaps it was written by a rival, and is passed over."""
    chain: list[Part] = []
    for match in filter(None, map(_PART.fullmatch, names(store, f"{FOLDER}/{name}"))):
        if int(match[1]) == (chain[-1].end if chain else 0):
            chain.append(Part(match[0], int(match[2]), match[3]))
    return chain


def add(store: Store, name: str, first: int, end: int, rows: pl.DataFrame) -> None:
    rows.write_parquet(buffer := io.BytesIO())
    data = buffer.getvalue()
    store.put(f"{FOLDER}/{name}/{first:012d}-{end:012d}-{xxhash.xxh3_128_hexdigest(data)}.parquet", [data])


def frames(store: Store, name: str) -> Iterator[pl.DataFrame]:
    for part in parts(store, name):
        if xxhash.xxh3_128_hexdigest(data := store.get(part.name)) != part.hash:
            raise DamagedError(f"{part.name} does not match its hash")
        yield pl.read_parquet(bytes(data))


def frame(store: Store, name: str) -> pl.LazyFrame:
    recipe(store, name)
    return pl.defer(lambda: pl.concat([SCHEMA.to_frame(), *frames(store, name)]), schema=SCHEMA)

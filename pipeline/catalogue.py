"""Which accepted groups have been compacted, and into which tables.

A table holds a run of consecutive groups. It counts once its entry is there. An entry is named by its first group and
can be made only once, so the entries form one chain whoever writes them.
"""

import msgspec
import xxhash
from msgspec import Raw, Struct

from rollbook.infra.store import Store, names
from rollbook.schemas.errors import DamagedError, check_format

FORMAT = 1
FOLDER = "catalogue"


class Entry(Struct, frozen=True):
    first: int  # sequence
    end: int
    file: str
    size: int
    footer_hash: str
    chunk_hashes: bytes  # 8 bytes for each column chunk, in the footer's order
    positions: dict[str, tuple[int, int]]  # the least and the greatest of each source's tasks
    last_step: int
    tokenizer_hash: str | None  # of the tokenizer that restores its texts
    dropped: bool = False  # only its tasks are left

    def may_hold(self, task: str) -> bool:
        source, _, position = task.rpartition(":")
        least, greatest = self.positions.get(source, (0, -1))
        return position.isdecimal() and len(position) < 20 and least <= int(position) <= greatest


class _Sealed(Struct):
    format: int
    hash: str
    entry: Raw


def name_of(first: int) -> str:
    return f"{FOLDER}/{first:012d}.json"


def write(store: Store, entry: Entry, *, new: bool) -> None:
    body = msgspec.json.encode(entry)
    sealed = msgspec.json.encode(_Sealed(FORMAT, xxhash.xxh3_64_hexdigest(body), Raw(body)))
    store.put(name_of(entry.first), [sealed], exclusive=new)


def read(store: Store) -> list[Entry]:
    entries: list[Entry] = []
    for name in names(store, FOLDER):
        if name != (expected := name_of(end(entries))):
            raise DamagedError(f"{expected} is missing from {store.location}")
        entries.append(read_entry(store, end(entries)))
    return entries


def read_entry(store: Store, first: int) -> Entry:
    name = name_of(first)
    try:
        sealed = msgspec.json.decode(store.get(name), type=_Sealed)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{name} cannot be read: {error}") from None
    check_format(name, sealed.format, FORMAT)
    if xxhash.xxh3_64_hexdigest(bytes(sealed.entry)) != sealed.hash:
        raise DamagedError(f"{name} does not match its hash")
    return msgspec.json.decode(sealed.entry, type=Entry)


def end(entries: list[Entry]) -> int:
    return entries[-1].end if entries else 0

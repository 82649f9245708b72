"""Disposable caches of folds of the journal, so that opening a run takes time for its live work and not its history."""

import logging

import xxhash
import zstandard
from msgspec import Struct, msgpack

from rollbook.infra.log import Log
from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import journal
from rollbook.pipeline.state import Ledger, State
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.records import Position

FORMAT = 1
FOLDER = "snapshots"
STATE, ACCOUNTS = f"{FOLDER}/state-{FORMAT}.msgpack", f"{FOLDER}/accounts-{FORMAT}.msgpack"
logger = logging.getLogger(__name__)


class Snapshot(Struct):
    position: Position
    last_record: str  # its hash ties the snapshot to one journal
    packed: bytes

    def fits(self, log: Log) -> bool:
        return self.last_record == _last_record(log, self.position)

    def fold(self) -> bytes:
        return zstandard.decompress(self.packed)


def encode(state: State) -> bytes:
    return msgpack.encode(state.ledger)


def write(store: Store, log: Log, position: Position, fold: bytes, name: str = STATE) -> None:
    body = msgpack.encode(Snapshot(position, _last_record(log, position), zstandard.compress(fold, 1)))
    store.put(name, [xxhash.xxh3_64_digest(body), body])


def read(store: Store, name: str) -> Snapshot | None:
    try:
        data = store.get(name)
    except MissingError:
        return None
    if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
        logger.warning("%s does not match its hash, so the whole journal is read instead", name)
        return None
    return msgpack.decode(data[8:], type=Snapshot)


def load(store: Store, log: Log) -> tuple[State, Position]:
    """The snapshot if it is sound and belongs to this journal; otherwise the empty state."""
    snapshot = read(store, STATE)
    if snapshot and snapshot.fits(log):
        return State(msgpack.decode(snapshot.fold(), type=Ledger)), snapshot.position
    return State(), journal.START


def current(store: Store, log: Log) -> State:
    """The state as of the journal's end, for a reader."""
    state, position = load(store, log)
    journal.fold(log, state.apply, position)
    return state


def seal(store: Store, log: Log) -> None:
    """Note how long a journal is that no coordinator has written."""
    state = State()
    if (position := journal.fold(log, state.apply)).offset:
        write(store, log, position, encode(state))


def check_reach(store: Store, log: Log) -> None:
    """A journal that is shorter than a snapshot remembers has lost records."""
    snapshot = read(store, STATE)
    if snapshot and snapshot.position.offset > (end := log.end()):
        raise DamagedError(f"{log.name} was cut: it has {end} records, and once had {snapshot.position.offset}")


def _last_record(log: Log, position: Position) -> str:
    return next((xxhash.xxh3_64_hexdigest(record) for _, record in log.read(position.offset - 1)), "")

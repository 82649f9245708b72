"""A disposable cache of the state, so that opening a run takes time for its live work and not for its history."""

import logging

import msgspec
import xxhash
from msgspec import Struct, msgpack

from rollbook.infra.log import Log
from rollbook.infra.store import MissingError, Store
from rollbook.pipeline import journal
from rollbook.pipeline.state import Ledger, State
from rollbook.schemas.records import Position

FORMAT = 1
_FOLDER = "snapshots"
_NAME = f"{_FOLDER}/state-{FORMAT}.msgpack"
logger = logging.getLogger(__name__)


class _Snapshot(Struct):
    position: Position
    last_record: str  # its hash ties the snapshot to one journal
    ledger: msgspec.Raw


def encode(state: State) -> bytes:
    return msgpack.encode(state.ledger)


def write(store: Store, log: Log, position: Position, ledger: bytes) -> None:
    body = msgpack.encode(_Snapshot(position, _last_record(log, position), msgspec.Raw(ledger)))
    store.sweep(_FOLDER)
    store.put(_NAME, [xxhash.xxh3_64_digest(body), body])


def load(store: Store, log: Log) -> tuple[State, Position]:
    """The snapshot if it is sound and belongs to this journal; otherwise the empty state."""
    snapshot = _read(store)
    if snapshot and snapshot.last_record == _last_record(log, snapshot.position):
        return State(msgpack.decode(snapshot.ledger, type=Ledger)), snapshot.position
    return State(), journal.START


def current(store: Store, log: Log) -> State:
    """The state as of the journal's end, for a reader."""
    state, position = load(store, log)
    for event in journal.events(log, position):
        state.apply(event)
    return state


def reach(store: Store) -> int:
    """How many records the journal had when the snapshot was taken."""
    snapshot = _read(store)
    return snapshot.position.offset if snapshot else 0


def _read(store: Store) -> _Snapshot | None:
    try:
        data = store.get(_NAME)
    except MissingError:
        return None
    if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
        logger.warning("%s does not match its hash, so the whole journal is read instead", _NAME)
        return None
    return msgpack.decode(data[8:], type=_Snapshot)


def _last_record(log: Log, position: Position) -> str:
    return next((xxhash.xxh3_64_hexdigest(record) for _, record in log.read(position.offset - 1)), "")

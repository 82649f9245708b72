"""Makes a run whose journal begins with a history. It becomes a run only once it is whole."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from msgspec.structs import replace

from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import Store, is_empty, staged_folder
from rollbook.pipeline import journal, snapshots, topics
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.config import parse_config
from rollbook.schemas.errors import InputError
from rollbook.schemas.events import Configured, Event
from rollbook.schemas.manifest import FORMAT, NO_FACTS, NO_MODEL, Manifest

_COMMIT_EVENTS = 256
_OF_A_QUEUE = ("queue.", "network.", "kafka.", "retention.")


def found(out: RunFolder, manifest: Manifest, fill: Callable[[Store], Iterable[Event]]) -> None:
    """`fill` puts the files in the store, and gives the events."""
    with _in_place(out, manifest) if manifest.topics else staged_run(out) as folder:
        if not manifest.topics:
            SqliteLog.create(folder.journal)
        events = iter(fill(folder.store))
        with folder.log(write=True, manifest=manifest) as log:
            writer = journal.Writer(log, journal.START, lambda entry: None)
            while some := list(islice(events, _COMMIT_EVENTS)):
                writer.commit(some)
            writer.commit([Configured(manifest.policy())])
            snapshots.seal(folder.store, log)
        folder.write_manifest(manifest)


def found_queue(out: RunFolder, settings: Mapping[str, Any]) -> None:
    """Make a run with no model and no trainer or, if there is one, give it these settings."""
    if other := [key for key in settings if not key.startswith(_OF_A_QUEUE)]:
        raise InputError(f"config key {other[0]} has no bearing on a plain queue")
    if not out.exists():
        config = parse_config({"model": NO_MODEL, **settings})
        prefix = topics.prefix_for(out, config.kafka)
        found(
            out,
            Manifest(FORMAT, secrets.token_hex(8), config, NO_FACTS, None, False, prefix, trains=False),
            lambda _: [],
        )
    elif (manifest := out.manifest()).trains:
        raise InputError(f"{out.location} is a run that trains a model; open it with rollbook.open")
    elif (config := parse_config(manifest.config.flat() | dict(settings))) != manifest.config:
        if bool(config.kafka.brokers) != bool(manifest.topics):
            raise InputError(f"config key kafka.brokers cannot move the journal of {out.location}")
        out.write_manifest(replace(manifest, config=config))


@contextmanager
def _in_place(out: RunFolder, manifest: Manifest) -> Iterator[RunFolder]:
    """A journal on Kafka is tied to its run's location, so that run cannot be made elsewhere and moved."""
    if out.store.files("") if out.remote else not is_empty(out.path):
        raise InputError(f"{out.location} exists and is not empty")
    topics.begin_journal(out, manifest)
    yield out


@contextmanager
def staged_run(out: RunFolder) -> Iterator[RunFolder]:
    """A hidden folder that becomes `out` if the block ends without an error."""
    if out.remote:
        raise InputError(f"{out.location} must be a folder")
    with staged_folder(out.path) as staged:
        yield RunFolder(staged)

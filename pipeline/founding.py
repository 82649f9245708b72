"""Makes a run whose journal begins with a history. It becomes a run only once it is whole."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import Store, sync_folder
from rollbook.pipeline import journal, snapshots, topics
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.errors import InputError
from rollbook.schemas.events import Configured, Event
from rollbook.schemas.manifest import Manifest

_COMMIT_EVENTS = 256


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


@contextmanager
def _in_place(out: RunFolder, manifest: Manifest) -> Iterator[RunFolder]:
    """A journal on Kafka is tied to its run's location, so that run cannot be made elsewhere and moved."""
    if out.store.files("") if out.remote else not _is_empty(out.path):
        raise InputError(f"{out.location} exists and is not empty")
    topics.begin_journal(out, manifest)
    yield out


@contextmanager
def staged_run(out: RunFolder) -> Iterator[RunFolder]:
    """A hidden folder that becomes `out` if the block ends without an error."""
    if out.remote:
        raise InputError(f"{out.location} must be a folder")
    if not _is_empty(out.path):
        raise InputError(f"{out.path} exists and is not an empty folder")
    out.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.path.parent) as scratch:
        (staged := Path(scratch, out.name)).mkdir()
        yield RunFolder(staged)
        staged.replace(out.path)
        sync_folder(out.path.parent)


def _is_empty(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))

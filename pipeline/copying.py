"""Copies a run, live or not, into a folder that stands alone: its journal goes into SQLite with the same offsets."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import MissingError, Store, names, sync_folder
from rollbook.pipeline.audit import audit
from rollbook.pipeline.folder import MODEL, RunFolder
from rollbook.schemas.config.operations import KafkaConfig, NetworkConfig, RayConfig
from rollbook.schemas.errors import DamagedError, InputError

_BEFORE_JOURNAL = (MODEL, "checkpoints")  # these must not be ahead of it
_AFTER_JOURNAL = ("partials", "packs", "versions")  # and it must not be ahead of these
_ROUNDS = 5  # a live run deletes files as they are copied, and each round has less to catch up on


def copy(source: RunFolder, out: RunFolder) -> RunFolder:
    """`out` appears only once its audit is clean."""
    manifest = source.manifest()
    config = replace(manifest.config, kafka=KafkaConfig(), ray=RayConfig(), network=NetworkConfig())
    with staged_run(out) as staged, source.log() as log:
        staged.write_manifest(replace(manifest, config=config, topics=None))
        SqliteLog.create(staged.journal)
        for _ in range(_ROUNDS):
            _take(source.store, staged.store, _BEFORE_JOURNAL)
            with closing(SqliteLog(staged.journal, write=True)) as own:
                own.extend(record for _, record in log.read(own.end()))
                _take(source.store, staged.store, _AFTER_JOURNAL)
                problems = audit(own, staged.store, config.rollout.samples).problems
            if not problems:
                return out
        raise DamagedError(f"{source.location} cannot be copied whole: {problems[0]}")


@contextmanager
def staged_run(out: RunFolder) -> Iterator[RunFolder]:
    """A hidden folder that becomes `out` if the block ends without an error."""
    if out.remote:
        raise InputError(f"{out.location} must be a folder")
    if out.path.exists() and (out.path.is_file() or any(out.path.iterdir())):
        raise InputError(f"{out.path} exists and is not an empty folder")
    out.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.path.parent) as scratch:
        (staged := Path(scratch, out.name)).mkdir()
        yield RunFolder(staged)
        staged.replace(out.path)
        sync_folder(out.path.parent)


def _take(source: Store, target: Store, folders: tuple[str, ...]) -> None:
    def take(name: str) -> None:
        with suppress(MissingError):  # the audit tells whether it was still needed
            target.adopt(source, name)

    with ThreadPoolExecutor(8) as threads:
        for folder in folders:
            list(threads.map(take, sorted(set(names(source, folder)) - set(names(target, folder)))))

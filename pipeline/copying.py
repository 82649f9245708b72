"""Copies a run, live or not, into a folder that stands alone: its journal goes into SQLite with the same offsets."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from msgspec.structs import replace

from rollbook.infra.log import Log
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import MissingError, Store, names
from rollbook.pipeline import catalogue, checkpoints, journal, packs, scores, snapshots, tables
from rollbook.pipeline.audit import audit
from rollbook.pipeline.folder import MODEL, RunFolder
from rollbook.pipeline.founding import staged_run
from rollbook.pipeline.weights import chain
from rollbook.schemas.config.operations import KafkaConfig, NetworkConfig, RayConfig
from rollbook.schemas.errors import DamagedError
from rollbook.schemas.events import Unsaved
from rollbook.schemas.records import PARTIALS

# The first must not be ahead of the journal, and the journal must not be ahead of the second.
_BEFORE_JOURNAL = (MODEL, checkpoints.FOLDER, catalogue.FOLDER, tables.FOLDER, tables.TASKS_FOLDER, scores.FOLDER)
_AFTER_JOURNAL = (PARTIALS, packs.FOLDER, chain.FOLDER, chain.NOTES)
_ROUNDS = 5  # a live run deletes files as they are copied, and each round has less to catch up on


def copy(source: RunFolder, out: RunFolder) -> RunFolder:
    """`out` appears only once its audit is clean."""
    manifest = source.manifest()
    config = replace(manifest.config, kafka=KafkaConfig(), ray=RayConfig(), network=NetworkConfig())
    with staged_run(out) as staged, source.log() as log:
        snapshots.check_reach(source.store, log)
        staged.write_manifest(replace(manifest, config=config, topics=None))
        for _ in range(_ROUNDS):
            _take(source.store, staged.store, _BEFORE_JOURNAL)
            staged.journal.unlink(missing_ok=True)
            SqliteLog.create(staged.journal)
            with closing(SqliteLog(staged.journal, write=True)) as own:
                own.extend(record for _, record in log.read(0))
                _take(source.store, staged.store, _AFTER_JOURNAL)
                _forget_lost_partials(staged.store, own)
                if not (problems := audit(own, staged.store, manifest).problems):
                    snapshots.seal(staged.store, own)
                    return out
        raise DamagedError(f"{source.location} cannot be copied whole: {problems[0]}")


def _forget_lost_partials(store: Store, log: Log) -> None:
    """A live run replaces its partials every few seconds, which is faster than they can be copied."""
    state = snapshots.current(store, log)
    lost = state.partial_packs.keys() - set(names(store, PARTIALS))
    if tasks := [task.id for task in state.ledger.tasks.values() if any(it.pack in lost for it in task.partial)]:
        journal.Writer(log, journal.START, lambda entry: None).commit([Unsaved(tasks)])


def _take(source: Store, target: Store, folders: tuple[str, ...]) -> None:
    def take(name: str) -> None:
        with suppress(MissingError):  # the audit tells whether it was still needed
            target.adopt(source, name)

    with ThreadPoolExecutor(8) as threads:
        for folder in folders:
            there, here = ({file[:2] for file in store.files(folder)} for store in (source, target))
            for name, _ in here - there:
                target.delete(name)
            list(threads.map(take, [name for name, _ in there - here]))

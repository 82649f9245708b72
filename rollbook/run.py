"""A run, as a Python program sees it. Imports stand inside the methods, so that each call loads only what it uses."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec.structs import replace

from rollbook import connections
from rollbook import settings as sources
from rollbook.pipeline import journal
from rollbook.pipeline.accounts import Accounts
from rollbook.pipeline.folder import Location, RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.schemas.config import Config, parse_config
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.events import Published
from rollbook.schemas.records import Cursor, Status, Version

if TYPE_CHECKING:
    import polars as pl

    from rollbook.consumers.trainer.link import Link
    from rollbook.pipeline.audit import Audit
    from rollbook.producers.intake import Intake
    from rollbook.schemas.samples import Group


def configure(folder: RunFolder, file: Path | None, overrides: Mapping[str, Any]) -> Config:
    """The file's settings or, without a file, the run's own, with the overrides on top."""
    base = sources.from_file(file) if file else folder.manifest().config.flat() if folder.exists() else {}
    return parse_config(base | sources.anchored(overrides, Path.cwd()))


class Run:
    def __init__(self, path: Location) -> None:
        self.folder = RunFolder(path)
        self.folder.manifest()
        self._intake: Intake | None = None

    @classmethod
    def create(cls, path: Location, file: Path | None, overrides: Mapping[str, Any]) -> "Run":
        with cls.claimed(path, file, overrides) as run:
            return run

    @classmethod
    @contextmanager
    def claimed(cls, path: Location, file: Path | None, overrides: Mapping[str, Any]) -> Iterator["Run"]:
        """Create or update the run, and keep any other `train` away from it while the block lasts."""
        from rollbook import preparation

        folder = RunFolder(path)
        with preparation.plan(folder, configure(folder, file, overrides)) as plan:
            claim = folder.claim("train")
            try:
                with start_blocking_portal() as portal:
                    portal.call(connections.check_unserved, folder)
                preparation.carry_out(folder, plan)
            except BaseException:
                claim.close()
                raise
        with claim:
            yield cls(path)

    @property
    def config(self) -> Config:
        return self.folder.manifest().config

    def train(self, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Status:
        """Do what `rollbook train --run` does. Ctrl-C and SIGTERM stop the run cleanly, and are then raised again."""
        import signal

        from rollbook.display import Progress
        from rollbook.supervisor import supervise

        with self.claimed(self.folder.location, None, settings or {}):
            stopped_by = supervise(self.folder, self.config, Progress(quiet=quiet))
        if stopped_by:
            signal.raise_signal(stopped_by)
        return self.status()

    def status(self) -> Status:
        with start_blocking_portal() as portal:
            return portal.call(connections.status, self.folder)

    def audit(self) -> "Audit":
        from rollbook.pipeline.audit import Audit, audit

        try:
            with self.folder.log() as log:
                return audit(log, self.folder.store, self.config.rollout.samples)
        except DamagedError as error:
            return Audit(0, Accounts().fates(), [str(error)])

    def samples(self) -> "pl.LazyFrame":
        """A row for each accepted sample, in order of acceptance."""
        from rollbook.pipeline import archive

        return archive.samples(self.folder.store, self._accounts())

    def tasks(self) -> "pl.LazyFrame":
        """A row for each submitted task, with its fate."""
        from rollbook.pipeline import archive

        return archive.tasks(self._accounts())

    def steps(self) -> "pl.LazyFrame":
        """A row for each trained step, with its metrics and the size of its update."""
        from rollbook.pipeline import archive

        return archive.steps(self.versions())

    def versions(self) -> list[Version]:
        with self.folder.log() as log:
            return [event.version for event in journal.events(log) if isinstance(event, Published)]

    def save_weights(self, out: str | PathLike[str], step: int | None = None) -> Version:
        """Write a step's weights, by default the newest, as a Hugging Face model folder."""
        from rollbook.pipeline.model_export import export

        return export(self.folder, self.versions(), Path(out).expanduser(), step)

    def submit(
        self, rows: Iterable[Any], *, source: str | None = None, priority: int = 0, wait: float = 60.0
    ) -> list[str]:
        """Add prompts, each as a row of a prompt file is, and return their task ids. If one is bad, none is added.

        With a `source` name the call may be repeated, or repeated with more rows at the end, and adds each row once.
        """
        from rollbook.producers import producer

        if isinstance(rows, str | Mapping):
            raise InputError("submit takes a list of prompts; put a single one in a list")
        if source == producer.FILE_SOURCE:
            raise InputError(f"the source name {source} belongs to prompts.path; choose another")
        name = source or f"call-{secrets.token_hex(6)}"
        prompts = self._load_intake().strictly(rows, name, priority)
        with self._queue() as (portal, queue):
            return portal.call(producer.submit, queue, name, prompts, wait if self.status().live else 0)

    def retry(self, tasks: Sequence[str] | None = None) -> list[str]:
        """Give these dead tasks, or all, a new set of attempts. Returns those that are pending again."""
        with self._queue() as (portal, queue):
            return portal.call(queue.retry, None if tasks is None else list(tasks))

    def read(self, name: str, *, limit: int = 64, wait: float = 0) -> Iterator[list["Group"]]:
        """Accepted groups that the cursor `name` has not had, until none has come for `wait` seconds.

        The cursor moves past a list when the next is asked for, so a reader that crashes gets its last list again.
        """
        from rollbook.pipeline import packs

        with self._queue() as (portal, queue):
            cursor: Cursor = portal.call(queue.cursor, name)
            while (page := portal.call(queue.read, cursor, limit, wait)).groups:
                yield packs.read(self.folder.store, page.groups)
                portal.call(queue.save_cursor, name, cursor := page.cursor)

    @contextmanager
    def trainer(self) -> Iterator["Link"]:
        """Take the place of the built-in trainer: `batches()` come in, and `publish()` sends weights out."""
        from rollbook.consumers.trainer.link import linked

        with (
            self.folder.claim("trainer"),
            self._queue() as (portal, queue),
            linked(queue, portal, self.folder, self.folder.manifest()) as link,
        ):
            yield link

    def scale(self, *, workers: int | None = None, engines: int | None = None) -> None:
        """Change how many workers and engines `train` runs, now and from now on. Leavers hand in their work."""
        manifest = self.folder.manifest()
        if engines is not None and manifest.config.engine.gpus:
            raise InputError("engines that share out engine.gpus cannot be scaled; add one with `rollbook engine`")
        given = {"rollout.workers": workers, "engine.count": engines}
        config = parse_config(manifest.config.flat() | {key: it for key, it in given.items() if it is not None})
        self.folder.write_manifest(replace(manifest, config=config))

    def copy(self, out: str | PathLike[str]) -> "Run":
        """Make a folder that holds the whole run and needs neither Kafka nor S3."""
        from rollbook.pipeline.copying import copy

        return Run(copy(self.folder, RunFolder(out)).location)

    def queue(self) -> AbstractAsyncContextManager[Queue]:
        """The queue's own interface: over HTTP if the run is live, and otherwise in this process."""
        return connections.any_queue(self.folder, self.config)

    @contextmanager
    def _queue(self) -> Iterator[tuple[BlockingPortal, Queue]]:
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self.queue()) as queue:
            yield portal, queue

    def _accounts(self) -> Accounts:
        accounts = Accounts()
        with self.folder.log() as log:
            for event in journal.events(log):
                accounts.apply(event)
        if accounts.problems:
            raise DamagedError(f"the journal contradicts itself: {accounts.problems[0]}")
        return accounts

    def _load_intake(self) -> "Intake":
        from rollbook.consumers.models.source import load_tokenizer
        from rollbook.producers.intake import Intake

        self._intake = self._intake or Intake(load_tokenizer(self.folder.model), self.folder.manifest())
        return self._intake

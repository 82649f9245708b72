"""What a Python program can do with a run. Imports stand inside the methods, so that a call loads only what it uses."""

import os
import re
import secrets
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec.structs import replace

from rollbook import connections
from rollbook import settings as sources
from rollbook.archive import Archive
from rollbook.pipeline import snapshots, topics
from rollbook.pipeline.folder import Location, RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.schemas.config import Config, flatten, parse_config
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Cursor, GroupRef, Lease, Result, Status

if TYPE_CHECKING:
    from rollbook.consumers.trainer.link import Link
    from rollbook.pipeline.retention import Collection
    from rollbook.producers.intake import Intake
    from rollbook.schemas.samples import Group


def configure(folder: RunFolder, file: Path | None, overrides: Mapping[str, Any]) -> Config:
    """The file's settings or, without a file, the run's own, with the overrides on top."""
    base = sources.from_file(file) if file else folder.manifest().config.flat() if folder.exists() else {}
    return parse_config(base | sources.anchored(overrides, Path.cwd()))


class Run(Archive):
    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self._intake: Intake | None = None

    @classmethod
    def create(cls, path: Location, file: Path | None, overrides: Mapping[str, Any]) -> "Run":
        with cls.claimed(path, file, overrides) as run:
            return run

    @classmethod
    def create_queue(cls, path: Location, overrides: Mapping[str, Any]) -> "Run":
        from rollbook.pipeline.founding import found_queue

        folder = RunFolder(path)
        found_queue(folder, dict(flatten(overrides)))
        return cls(path)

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

    def train(self, settings: Mapping[str, Any] | None = None, *, quiet: bool = False) -> Status:
        """Do what `rollbook train --run` does. Ctrl-C and SIGTERM stop the run cleanly, and are then raised again."""
        with self.claimed(self.folder.location, None, settings or {}):
            return self._supervise(quiet)

    def status(self) -> Status:
        with start_blocking_portal() as portal:
            return portal.call(connections.status, self.folder)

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
        with self._queue() as (portal, queue):
            cursor: Cursor = portal.call(queue.cursor, name)
            while (page := portal.call(queue.read, cursor, limit, wait)).groups:
                yield self.read_groups(page.groups)
                portal.call(queue.save_cursor, name, cursor := page.cursor)

    @contextmanager
    def trainer(self, *, distributed: bool = False) -> Iterator["Link"]:
        """Take the place of the built-in trainer. If `distributed`, every rank of the process group calls this."""
        from rollbook.consumers.trainer import link, ranks

        world, connection = ranks.of_world() if distributed else ranks.ALONE, None
        with ExitStack() as stack:
            if world.rank == 0:
                stack.enter_context(self.folder.claim("trainer"))
                portal, queue = stack.enter_context(self._queue())
                connection = link.Connection(queue, portal)
            yield stack.enter_context(link.linked(connection, self.folder, self.folder.manifest(), world))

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

    def fork(self, out: Location, step: int, settings: Mapping[str, Any] | None = None) -> "Run":
        """Make a run that goes on from `step` of this one, with these settings changed. `train` then runs it."""
        from rollbook import lineage

        lineage.fork(self.folder, RunFolder(out), step, sources.anchored(settings or {}, Path.cwd()))
        return Run(out)

    def replay(
        self,
        out: Location,
        settings: Mapping[str, Any] | None = None,
        *,
        scores: str | None = None,
        quiet: bool = False,
    ) -> "Run":
        """Train a new run on this one's recorded batches, with no engine. The same call again goes on with it."""
        with self.replaying(out, settings or {}, scores) as run:
            run._supervise(quiet)
        return run

    @contextmanager
    def replaying(self, out: Location, settings: Mapping[str, Any], scores: str | None) -> Iterator["Run"]:
        """The run that `replay` trains, claimed for the block."""
        from rollbook import lineage

        lineage.replay(self.folder, RunFolder(out), sources.anchored(settings, Path.cwd()), scores)
        with (run := Run(out)).folder.claim("train"):
            yield run

    def rescore(
        self,
        reward: str,
        settings: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        progress: Callable[[int, int], None] = lambda done, of: None,
    ) -> str:
        """Score every stored sample that has no score under `name` yet, and return that name."""
        from rollbook.consumers.analysis.rescoring import rescore
        from rollbook.pipeline import scores

        given = {
            "reward.processes": min(256, len(os.sched_getaffinity(0))),
            **dict(flatten(settings or {})),
            "reward.name": reward,
        }
        if other := [key for key in given if not key.startswith(("reward.", "sandbox."))]:
            raise InputError(f"config key {other[0]} has no bearing on a reward")
        config = parse_config({"model": "any"} | sources.anchored(given, Path.cwd()))
        name = name or re.sub(r"[^A-Za-z0-9]+", "_", reward.rpartition(":")[2]).strip("_")[:64]
        if not scores.NAME.fullmatch(name) or name == "seconds":
            raise InputError("the scores' name must be up to 64 letters, digits and underscores, and not `seconds`")
        now, limit = self._now(), self.config.rollout.max_new_tokens
        with self.folder.claim(f"rescore-{name}"), start_blocking_portal() as portal:
            portal.call(
                rescore,
                now,
                name,
                config.reward,
                limit,
                lambda done: progress(done, now.accounts.accepted),
                config.sandbox,
                [self.folder.path],
            )
        return name

    def gc(self, settings: Mapping[str, Any] | None = None, *, dry_run: bool = False) -> "Collection":
        """Compact packs and delete what is not needed. The settings hold for this call alone."""
        from rollbook.pipeline.retention import collect

        config = configure(self.folder, None, settings or {})
        if not dry_run and (manifest := self.folder.manifest()).topics:
            with self.folder.log() as log:
                topics.check_tie(self.folder, manifest, snapshots.current(self.folder.store, log))
        with nullcontext() if dry_run else self.folder.claim("gc"), self.folder.log() as log:
            return collect(self.folder.store, log, config, dry_run=dry_run)

    def queue(self) -> AbstractAsyncContextManager[Queue]:
        """The queue's own interface: over HTTP if the run is live, and otherwise in this process."""
        return connections.any_queue(self.folder, self.config)

    def write_pack(self, leases: Sequence[Lease], groups: Sequence["Group"]) -> list[Result]:
        """Store a finished group for each lease, durably and in one file. Returns what the queue's `complete` takes."""
        from rollbook.pipeline import packs

        if [lease.claim.task for lease in leases] != [group.task for group in groups]:
            raise InputError("write_pack takes one group for each lease, of the same task and in the same order")
        refs = packs.write(self.folder.store, groups) if groups else []
        return list(map(packs.result, (lease.claim for lease in leases), groups, refs))

    def read_groups(self, refs: Sequence[GroupRef]) -> list["Group"]:
        """The groups of one of the queue's pages or batches, checked against their hashes."""
        from rollbook.pipeline import packs

        return packs.read(self.folder.store, refs)

    @contextmanager
    def _queue(self) -> Iterator[tuple[BlockingPortal, Queue]]:
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self.queue()) as queue:
            yield portal, queue

    def _supervise(self, quiet: bool) -> Status:
        from rollbook.display import Progress
        from rollbook.supervisor import supervise

        if stopped_by := supervise(self.folder, self.config, Progress(quiet=quiet)):
            signal.raise_signal(stopped_by)
        return self.status()

    def _load_intake(self) -> "Intake":
        from rollbook.consumers.models.source import run_tokenizer
        from rollbook.producers.intake import Intake

        if not self.folder.manifest().trains:
            raise InputError("a plain queue has no tokenizer; submit token ids through `queue()`")
        self._intake = self._intake or Intake(run_tokenizer(self.folder.model), self.folder.manifest())
        return self._intake

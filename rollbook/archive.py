"""What a Python program can read of a run. Each call sees one moment of it, whether it is live, stopped or crashed.

Imports stand inside the methods, so that each call loads only what it uses.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.pipeline.accounts import Accounts
from rollbook.pipeline.folder import Location, RunFolder
from rollbook.schemas.config import Config
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.manifest import Origin
from rollbook.schemas.records import Version

if TYPE_CHECKING:
    import polars as pl

    from rollbook.pipeline.audit import Audit
    from rollbook.pipeline.moment import Moment


class Archive:
    def __init__(self, path: Location) -> None:
        self.folder = RunFolder(path)
        self.folder.manifest()

    @property
    def config(self) -> Config:
        return self.folder.manifest().config

    @property
    def origin(self) -> Origin | None:
        """What it was forked, replayed or imported from."""
        return self.folder.manifest().origin

    def audit(self) -> "Audit":
        from rollbook.pipeline.audit import Audit, audit

        try:
            with self.folder.log() as log:
                return audit(log, self.folder.store, self.folder.manifest())
        except DamagedError as error:
            return Audit(0, Accounts().fates(), [str(error)])

    def samples(self) -> "pl.LazyFrame":
        """A row for each accepted sample, in order of acceptance. Each set of scores adds a column `reward_NAME`."""
        return self._samples(self._now())

    def task(self, id: str) -> "pl.DataFrame":
        """One task's samples. It has none unless its group was accepted."""
        now = self._now()
        return (
            self._samples(now._replace(entries=[it for it in now.entries if it.may_hold(id)]))
            .filter(task_id=id)
            .collect()
        )

    def tasks(self) -> "pl.LazyFrame":
        """A row for each submitted task, with its fate."""
        from rollbook.pipeline import archive

        return archive.tasks(self._now())

    def steps(self) -> "pl.LazyFrame":
        """A row for each trained step, with its metrics and the size of its update."""
        from rollbook.pipeline import archive

        return archive.steps(self.published())

    def versions(self) -> "pl.LazyFrame":
        """A row for each published version."""
        from rollbook.pipeline import archive

        return archive.versions(self.published())

    def evaluations(self) -> "pl.LazyFrame":
        """A row for each finished evaluation of a set, with its reward and pass@k."""
        from rollbook.pipeline import archive
        from rollbook.pipeline.evaluation_frame import evaluations

        now = self._now()
        return evaluations(archive.tasks(now), archive.samples(now), self.config.evaluation.scoring())

    def scores(self, name: str) -> "pl.LazyFrame":
        """A row for each sample that `rescore` has scored under this name."""
        from rollbook.pipeline import scores

        return scores.frame(self.folder.store, name)

    def published(self) -> list[Version]:
        return self._now().accounts.versions

    def decode(self, tokens: Sequence[int]) -> str:
        """Token ids as text, special tokens included."""
        from rollbook.pipeline import texts

        if not (decoder := texts.decoder(self.folder.store)):
            raise InputError(f"{self.folder.location} has no {texts.FILE}")
        return decoder.text(tokens, special=True)

    def sql(self, query: str) -> "pl.LazyFrame":
        """Polars' SQL over the tables that have a method here."""
        from rollbook.consumers.analysis import queries

        return queries.sql(self._frames(), query)

    def export(
        self,
        out: str | PathLike[str],
        *,
        table: str = "samples",
        where: str | None = None,
        columns: Sequence[str] | None = None,
        best: bool = False,
        chat: bool = False,
    ) -> int:
        """Write a table as Parquet, JSONL or CSV, and return its number of rows."""
        from rollbook.consumers.analysis import export, queries

        path, frames = Path(out).expanduser().resolve(), self._frames()
        if table not in frames or ((best or chat) and table != "samples"):
            raise InputError(f"the table must be one of {', '.join(frames)}, and samples for the best or for chats")
        if self.folder.path / "tables" in path.parents:
            raise InputError(f"{path} would lie among the run's own tables")
        frame = queries.where(frames[table](), where)
        frame = export.best(frame) if best else frame
        frame = export.conversations(frame) if chat else frame
        if unknown := [name for name in columns or () if name not in frame.collect_schema()]:
            raise InputError(f"there is no column {unknown[0]}; there are {', '.join(frame.collect_schema())}")
        return export.export(frame.select(list(dict.fromkeys(columns))) if columns else frame, path)

    def report(self, out: str | PathLike[str], *others: "Archive", groups: int = 300, where: str | None = None) -> None:
        """Write an HTML page on this run, beside any others. Its browser holds up to `groups` of those that match."""
        from rollbook.consumers.analysis import queries, report
        from rollbook.consumers.analysis.report.figures import figures

        if Path(out).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{out} must end in .html")
        runs: list[dict[str, Any]] = []
        for run in (self, *others):
            alike = sum(other.folder.name == run.folder.name for other in (self, *others))
            name = "/".join(run.folder.location.split("/")[-2 if alike > 1 else -1 :])
            with queries.explained():
                runs.append(figures(name, run.folder.manifest(), run._now(), groups, where))
        report.write(runs, Path(out).expanduser())

    def save_weights(self, out: str | PathLike[str], step: int | None = None) -> Version:
        """Write a step's weights, by default the newest, as a Hugging Face model folder."""
        from rollbook.pipeline.model_export import export

        return export(self.folder, self.published(), Path(out).expanduser(), step)

    def _samples(self, now: "Moment") -> "pl.LazyFrame":
        from rollbook.pipeline import archive, scores

        frame, keys = archive.samples(now), ["sequence", "sample_index"]
        for name in scores.sets(self.folder.store):
            rewards = self.scores(name).select(*keys, **{f"reward_{name}": "reward"})
            frame = frame.join(rewards, keys, how="left", maintain_order="left")
        return frame

    def _frames(self) -> dict[str, Callable[[], "pl.LazyFrame"]]:
        return {it.__name__: it for it in (self.samples, self.tasks, self.steps, self.versions, self.evaluations)}

    def _now(self) -> "Moment":
        from rollbook.pipeline.moment import capture

        with self.folder.log() as log:
            return capture(self.folder.store, log)

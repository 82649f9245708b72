"""A trainer's hold on a run: batches come in and versions go out. Its calls block, as training loops do.

Only the first rank speaks to the queue. It passes on references, and each rank reads the packs for itself.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from anyio.from_thread import BlockingPortal
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from rollbook.consumers.models import sharding
from rollbook.consumers.trainer.charts import Charts, charts
from rollbook.consumers.trainer.dataset import Dataset, Step
from rollbook.consumers.trainer.publisher import Dtypes, NamedTensors, Publisher, dtype_of
from rollbook.consumers.trainer.ranks import ALONE, Ranks
from rollbook.infra.store import Store
from rollbook.pipeline import packs
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.weights.chain import Follower, Writer
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Batch, Cursor, Metrics, Version

_POLL_SECONDS = 0.25
_START = Cursor()


class Connection(NamedTuple):
    queue: Queue
    portal: BlockingPortal  # to the event loop that `queue` lives on


class _Head(Publisher):
    """The first rank's side. Making one fences the run's trainer before it."""

    def __init__(self, connection: Connection, store: Store, config: WeightsConfig, charts: Charts) -> None:
        (self._queue, self._portal), self._charts = connection, charts
        self._name = secrets.token_hex(8)
        self._portal.call(self._queue.join_trainer, self._name)
        super().__init__(Writer(store, config, self.versions()), self._tell)

    def versions(self) -> list[Version]:
        return self._portal.call(self._queue.versions)

    def poll(self, after: Cursor) -> Batch | bool:
        """The next batch, or whether one may yet come."""
        self.check()
        batch = self._portal.call(self._queue.batch, self._name, after, _POLL_SECONDS)
        return batch or not self._portal.call(self._queue.starved)

    def chart_evaluations(self) -> bool:
        """Chart those that have ended at the newest version. Returns whether another is still to come."""
        if not self._charts.wants_evaluations:
            return False
        status = self._portal.call(self._queue.status)
        self._charts.add_evaluations(it for it in status.evaluations if it.step == status.step)
        return bool(status.evaluating)

    def _tell(self, version: Version) -> None:
        self.chart_evaluations()  # the batch of this step was not recorded until they had ended
        while not self._portal.call(self._queue.publish, self._name, version, _POLL_SECONDS):
            pass  # this step's first version is being evaluated
        self._charts.add_version(version)


class Link:
    """With several ranks, each must make the same calls in the same order."""

    def __init__(self, head: _Head | None, store: Store, manifest: Manifest, ranks: Ranks) -> None:
        self._head, self._store, self._manifest, self.ranks = head, store, manifest, ranks
        self._published_before = newest.step if (newest := self.flush()) else 0

    def batches(self, after: Cursor = _START, stopped: Callable[[], bool] = lambda: False) -> Iterator[Step]:
        """Recorded batches, then new ones, until the last step or the last prompt."""
        if self._manifest.origin and after.count <= self._manifest.origin.step:
            after = Cursor(after.count)  # its position may be in a parent's journal
        while after.count < self._manifest.config.train.steps:
            found = self._head.poll(after) if self._head and not stopped() else False
            found = self.ranks.share(found, Batch | bool)
            if isinstance(found, Batch):
                after = found.cursor
                yield Step(found.step, packs.read(self._store, found.groups), after)
            elif not found:
                return

    def dataset(self, **options: Any) -> Dataset:
        """This rank's share of each batch, as tensors. The options are those of `Dataset`."""
        options = {"rank": self.ranks.rank, "ranks": self.ranks.size} | options
        return Dataset(self.batches, self._manifest, **options)

    def publish(
        self,
        weights: Module | NamedTensors,
        step: int,
        *,
        dtype: Dtypes = None,
        metrics: Metrics | None = None,
    ) -> None:
        """Make these the newest version, rounding floats to `dtype`. While old steps are retrained it does nothing."""
        if step < self._published_before:
            return
        keep = self._head is not None
        if isinstance(weights, DistributedDataParallel):
            weights = weights.module
        if isinstance(weights, Module):
            if not isinstance(weights, PreTrainedModel):
                raise InputError("publish takes a Transformers model, or tensors under its checkpoint's names")
            rounding = {name: it for name in weights.state_dict() if (it := dtype_of(name, dtype))}
            weights = sharding.export(weights, rounding, keep=keep)
        named = weights.items() if isinstance(weights, Mapping) else weights
        gathered = ((name, sharding.whole(tensor, dtype_of(name, dtype), keep=keep)) for name, tensor in named)
        if self._head:
            self._head.publish(gathered, step, dtype=dtype, metrics=metrics)
        else:
            for _ in gathered:
                pass

    def flush(self) -> Version | None:
        """Wait until all is durable and announced, and return the newest version. Raises what went wrong."""
        return self.ranks.share(self._head.flush() if self._head else None, Version | None)

    def chart_last_evaluations(self, stopped: Callable[[], bool] = lambda: False) -> None:
        """If the run is charted, wait for the newest version's evaluations. Call it after the last step."""
        self.flush()
        while self._head and not stopped() and self._head.chart_evaluations():
            time.sleep(_POLL_SECONDS)

    def published(self) -> Weights:
        """The newest version's weights."""
        self.flush()
        follower = Follower(self._store)
        follower.advance(self.ranks.share(self._head.versions() if self._head else [], list[Version]))
        return follower.weights


@contextmanager
def linked(
    connection: Connection | None, folder: RunFolder, manifest: Manifest, ranks: Ranks = ALONE
) -> Iterator[Link]:
    """The first rank, and no other, has a `connection`."""
    if connection is None:
        yield Link(None, folder.store, manifest, ranks)
        return
    with charts(folder, manifest) as charted:
        head = _Head(connection, folder.store, manifest.config.weights, charted)
        try:
            yield Link(head, folder.store, manifest, ranks)
        finally:
            head.flush()

"""A trainer's hold on a run: batches come in and versions go out. Its calls block, as training loops do."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anyio.from_thread import BlockingPortal

from rollbook.consumers.trainer.charts import charts
from rollbook.consumers.trainer.publisher import Publisher
from rollbook.infra.store import Store
from rollbook.pipeline import packs
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.weights.chain import Follower, Writer
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config import Config
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Cursor, Version
from rollbook.schemas.samples import Group

_POLL_SECONDS = 0.25
_START = Cursor()


class Step(NamedTuple):
    number: int
    groups: list[Group]
    cursor: Cursor  # save it with the model, to go on after this step


class Link(Publisher):
    """Making one fences the run's trainer before it. `portal` leads to the event loop that `queue` lives on."""

    def __init__(
        self, queue: Queue, portal: BlockingPortal, store: Store, config: Config, chart: Callable[[Version], None]
    ) -> None:
        self._queue, self._portal, self._store, self._steps = queue, portal, store, config.train.steps
        self._chart = chart
        self._name = secrets.token_hex(8)
        portal.call(queue.join_trainer, self._name)
        super().__init__(Writer(store, config.weights, portal.call(queue.versions)), self._tell)

    def batches(self, after: Cursor = _START, stopped: Callable[[], bool] = lambda: False) -> Iterator[Step]:
        """Recorded batches, then new ones, until the last step or the last prompt."""
        while after.count < self._steps and not stopped():
            self.check()
            batch = self._portal.call(self._queue.batch, self._name, after, _POLL_SECONDS)
            if batch:
                after = batch.cursor
                yield Step(batch.step, packs.read(self._store, batch.groups), after)
            elif self._portal.call(self._queue.starved):
                return

    def published(self) -> Weights:
        """The newest version's weights."""
        self.flush()
        follower = Follower(self._store)
        follower.advance(self._portal.call(self._queue.versions))
        return follower.weights

    def _tell(self, version: Version) -> None:
        self._portal.call(self._queue.publish, self._name, version)
        self._chart(version)


@contextmanager
def linked(queue: Queue, portal: BlockingPortal, folder: RunFolder, manifest: Manifest) -> Iterator[Link]:
    with charts(folder, manifest) as chart:
        link = Link(queue, portal, folder.store, manifest.config, chart)
        try:
            yield link
        finally:
            link.flush()

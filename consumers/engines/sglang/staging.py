"""All of an update that can be done while the server generates: fetch, decode, verify, and map onto its parameters."""

import shutil
import time
from collections.abc import Sequence

from msgspec import Struct

from rollbook.consumers.engines.sglang.mapping import RankMapping
from rollbook.infra.store import Store
from rollbook.pipeline.weights import tensors
from rollbook.pipeline.weights.chain import Tracker
from rollbook.pipeline.weights.mirror import Change, Mirror
from rollbook.pipeline.weights.tensors import BITS, Weights
from rollbook.schemas.records import Version

_BATCH_BYTES = 192 << 20  # of changes in memory, and so of one patch file


class Plan(Struct):
    """What takes a server from the weights that it holds to the mirror's. Each list has an entry for each rank."""

    patches: list[list[str]]  # files in the staging folder, in order
    whole: list[set[str]]  # tensors to load from the mirror


class Stager(Tracker):
    """Moves a mirror along the chain. `plan` is None once the server can follow only by reloading it."""

    def __init__(self, store: Store, mirror: Mirror) -> None:
        super().__init__(store)
        self.mirror, self.folder = mirror, mirror.folder / ".staging"
        self.plan: Plan | None = None
        self.decode_seconds = 0.0
        self._mappings: Sequence[RankMapping] = ()
        self._batch: list[Change] = []
        self._batch_bytes = 0

    def begin(self, mappings: Sequence[RankMapping]) -> None:
        """The server now holds the mirror's weights."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self._mappings, self._batch, self._batch_bytes, self.decode_seconds = mappings, [], 0, 0.0
        self.plan = Plan([[] for _ in mappings], [set() for _ in mappings]) if mappings else None

    def advance(self, versions: Sequence[Version]) -> None:
        if not self.version or self.version.hash != self.mirror.hash:  # it may be left from an earlier process
            self.version = next((version for version in reversed(versions) if version.hash == self.mirror.hash), None)
        super().advance(versions)

    def _reset(self, anchor: Weights) -> None:
        self.plan = None
        self.mirror.reset(anchor)

    def _patch(self, data: memoryview, name: str, base: str) -> None:
        start = time.perf_counter()
        if not self.mirror.apply(data, name, self._observe):
            self.plan = None
        self._flush()  # two versions may change one weight, so they never share a file
        self.decode_seconds += time.perf_counter() - start

    def _observe(self, change: Change) -> None:
        if BITS[change.dtype] != 8 * change.values.itemsize:  # its words are not its elements
            self.plan = None
        self._batch.append(change)
        self._batch_bytes += change.places.nbytes + change.values.nbytes
        if self._batch_bytes >= _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if not self.plan:
            return
        for rank, mapping in enumerate(self._mappings):
            self.plan.whole[rank] |= mapping.whole & {change.name for change in batch}
            if patch := mapping.patch(batch):
                name = f"{rank}-{len(self.plan.patches[rank])}.patch"
                with (self.folder / name).open("wb") as file:
                    file.writelines(tensors.serialise(patch, {}))
                self.plan.patches[rank].append(name)

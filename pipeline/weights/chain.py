"""The chain of versions: an anchor now and then, and a delta from each version to the next."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from rollbook.infra.store import Store, names
from rollbook.pipeline.weights import delta, hashing, tensors
from rollbook.pipeline.weights.tensors import Tensor, Weights
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.errors import DamagedError, RollbookError, check_format
from rollbook.schemas.records import Metrics, Stored, Version

FOLDER = "versions"
NOTES = "kept"
_NOTE = f"{NOTES}/versions-from-"
ANCHOR_FORMAT = "1"
_FORMAT_KEY = "rollbook.anchor"
logger = logging.getLogger(__name__)


def main_dtype(weights: Weights) -> str:
    return max(weights.values(), key=lambda tensor: len(tensor.data)).dtype


def read_anchor(store: Store, version: Version) -> dict[str, Tensor]:
    """Read-only views of an anchor that matches its hash."""
    assert version.anchor
    name = version.anchor.name
    weights, metadata = tensors.parse(store.get(name), name)
    check_format(name, metadata.get(_FORMAT_KEY), ANCHOR_FORMAT, "anchor format")
    if hashing.digest(weights) != version.hash:
        raise DamagedError(f"{name} does not match its hash")
    return weights


def read_first(store: Store) -> dict[str, Tensor]:
    """The weights that the run began with. They are never retired, and their file's name holds their hash."""
    found = [name for name in names(store, FOLDER) if id_of(name) == 0]
    if len(found) != 1:
        raise DamagedError(f"{store.location}/{FOLDER} should hold one file of version 0, and holds {len(found)}")
    return read_anchor(store, Version(0, 0, found[0].partition("-")[2].partition(".")[0], 0, Stored(found[0], 0), None))


def oldest_kept(anchors: Sequence[int], newest: int, keep: int | None) -> int:
    """The anchor that the oldest version to keep is built on."""
    return max((anchor for anchor in anchors if keep and anchor <= newest + 1 - keep), default=0)


def oldest(store: Store, versions: Sequence[Version]) -> int:
    """The files of earlier versions, bar version 0, may be gone: by the trainer's word, or by a collection's."""
    notes = (name.removeprefix(_NOTE) for name in names(store, NOTES))
    return max([versions[-1].oldest if versions else 0, *(int(note) for note in notes if note.isdecimal())])


def note_oldest(store: Store, id: int) -> None:
    """Call it before deleting. It is an empty file for each note, so that two writers cannot move it back."""
    if id > (before := oldest(store, ())):
        store.put(f"{_NOTE}{id}", [])
        store.delete(f"{_NOTE}{before}")


def why_unwanted(name: str, oldest: int, published: Mapping[int, Version]) -> str | None:
    """Why a file may be deleted. A stray goes only once its id is taken: until then it may yet be published."""
    if 0 < (id := id_of(name)) < oldest:
        return "old version"
    return "orphan" if id in published and name not in published[id].files() else None


def routes(versions: Sequence[Version], held: Version | None) -> list[tuple[Version | None, Sequence[Version]]]:
    """The ways to the last version, by the bytes that they fetch: an anchor to start from, if any, then deltas."""
    found: list[tuple[int, Version | None, Sequence[Version]]] = []
    cost = 0
    for index in reversed(range(len(versions))):
        version = versions[index]
        if version.anchor:
            found.append((cost + version.anchor.size, version, versions[index + 1 :]))
        if not version.delta:
            break
        cost += version.delta.size
        if held and held.id == version.id - 1:
            found.append((cost, None, versions[index:]))
    return [(anchor, deltas) for _, anchor, deltas in sorted(found, key=lambda route: route[0])]


class Tracker(ABC):
    """A copy of the weights that moves along the chain. Whatever fails, it matches the hash of `version`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.version: Version | None = None

    @abstractmethod
    def _reset(self, anchor: Weights) -> None: ...

    @abstractmethod
    def _patch(self, data: memoryview, name: str, base: str) -> None: ...

    def advance(self, versions: Sequence[Version]) -> None:
        """Reach the last of these consecutive versions by the cheapest route that works."""
        if self.version and self.version.id >= versions[-1].id:
            return
        errors = []
        for anchor, deltas in routes(versions, self.version):
            try:
                if anchor:
                    self._reset(read_anchor(self._store, anchor))
                    self.version = anchor
                for version in deltas:
                    self._apply(version)
                return
            except RollbookError as error:
                logger.warning("one route to version %d failed: %s", versions[-1].id, error)
                errors.append(str(error))
        raise DamagedError(
            f"version {versions[-1].id} cannot be rebuilt: {errors[0] if errors else 'no anchor is kept'}"
        )

    def _apply(self, version: Version) -> None:
        assert self.version and version.delta
        name = version.delta.name
        data = self._store.get(name)
        if delta.ends(data, name) != (self.version.hash, version.hash):
            raise DamagedError(f"{name} does not lead from version {self.version.id} to version {version.id}")
        self._patch(data, name, self.version.hash)
        self.version = version


class Follower(Tracker):
    """A copy in memory."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.weights: dict[str, Tensor] = {}

    def _reset(self, anchor: Weights) -> None:
        self.weights = tensors.copy(anchor)

    def _patch(self, data: memoryview, name: str, base: str) -> None:
        delta.apply(self.weights, data, name, base=base)


class Writer:
    """Adds to the chain. Only the run's one trainer may have a writer."""

    def __init__(self, store: Store, config: WeightsConfig, versions: Sequence[Version]) -> None:
        self._store, self._config = store, config
        self._anchors = [version.id for version in versions if version.anchor]
        self.newest = versions[-1] if versions else None
        self._weights = self._rebuild(versions) if versions else None
        store.sweep(FOLDER)
        self._files = set(names(store, FOLDER))
        self._delete_unwanted(0, versions)

    def write(self, weights: Weights, step: int, metrics: Metrics | None = None) -> Version | None:
        """Store the next version, unless these are the newest one's bytes and step.

        `weights` are the next delta's base, so they must stay unchanged until another version is written.
        """
        newest = self.newest
        change = delta.encode(self._weights, weights, base=newest.hash) if newest and self._weights else None
        hash = change.result if change else hashing.digest(weights)
        if newest and (step, hash) == (newest.step, newest.hash):
            return None
        id = newest.id + 1 if newest else 0
        stem = f"{FOLDER}/{id:06d}-{hash}"
        anchor = stored = None
        if change:
            stored = Stored(name := f"{stem}.delta.safetensors", self._store.put(name, change.parts))
        if not change or id - self._anchors[-1] >= self._config.anchor_every:
            parts = tensors.serialise(weights, {"format": "pt", _FORMAT_KEY: ANCHOR_FORMAT})
            anchor = Stored(name := f"{stem}.anchor.safetensors", self._store.put(name, parts))
            self._anchors.append(id)
        self._weights = weights
        self.newest = Version(id, step, hash, tensors.size(weights), anchor, stored, metrics, self._oldest(id))
        self._files.update(self.newest.files())
        return self.newest

    def retire(self) -> None:
        """Delete what the newest version says is not kept. Call it only once that version is published."""
        assert self.newest
        self._delete_unwanted(self.newest.oldest, [self.newest])

    def _delete_unwanted(self, oldest: int, published: Sequence[Version]) -> None:
        by_id = {version.id: version for version in published}
        for name in sorted(name for name in self._files if why_unwanted(name, oldest, by_id)):
            self._store.delete(name)
            self._files.remove(name)

    def _oldest(self, id: int) -> int:
        return max(self.newest.oldest if self.newest else 0, oldest_kept(self._anchors, id, self._config.keep))

    def _rebuild(self, versions: Sequence[Version]) -> Weights | None:
        follower = Follower(self._store)
        try:
            follower.advance(versions)
        except DamagedError as error:
            logger.warning("%s; the next version will be an anchor", error)
            return None
        return follower.weights


def id_of(name: str) -> int:
    digits = name.removeprefix(f"{FOLDER}/").partition("-")[0]
    return int(digits) if digits.isdecimal() else -1

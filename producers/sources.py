"""The sources that `prompts.path` names, each read in a seeded order with one window of it in memory.

An epoch shuffles a source's parts, reads their blocks a window at a time, and shuffles the rows of each window.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec import Struct

from rollbook.producers import files, paths
from rollbook.producers.files import PromptFile
from rollbook.producers.rows import Block, Part, Row, Rows
from rollbook.schemas.config.prompts import PromptsConfig

WINDOW_BYTES = 32 << 20
COUNTED_BYTES = 256 << 20  # in more than this, counting the lines before a row would hold up the start
_TAKEN_ROWS = 4096
_THREADS = min(4, os.cpu_count() or 1)


class Place(Struct, frozen=True, array_like=True):
    """Where to go on from: the window that begins at a block of a part, and a row of that window."""

    epoch: int = 0
    part: int = 0
    block: int = 0
    row: int = 0


class PromptSource(NamedTuple):
    name: str
    weight: float
    parts: list[Part]
    notices: list[str]

    def in_order(self) -> Iterator[Row]:
        return files.in_order(self.parts)

    def epoch(self, start: Place, seed: int | None) -> Iterator[tuple[Row, Place]]:
        """The rest of an epoch's rows, each with the place after it. Without a seed they come in the files' order."""
        skip = start.row
        for (part, block), loaded in self.windows(start, seed):
            for index, row in enumerate(_mixed(loaded, skip, seed, start.epoch, part, block), skip + 1):
                yield row, Place(start.epoch, part, block, index)
            skip = 0

    def windows(self, start: Place, seed: int | None) -> Iterator[tuple[tuple[int, int], list[Rows]]]:
        """Each window's first part and block, and its rows, which last until the next is asked for."""
        loaded: list[Rows] = []

        def load(block: Block) -> Rows:
            del loaded[:1]  # freed all at once, the last window's memory would go back to the system, and cost time
            return block.load()

        order = _order(len(self.parts), seed, start.epoch)
        window: list[Future[Rows]] = []
        size, first = 0, (0, 0)
        with ThreadPoolExecutor(_THREADS) as pool, ThreadPoolExecutor(1) as single:
            for part in range(start.part, len(order)):
                skip = start.block if part == start.part else 0
                for number, block in islice(enumerate(self.parts[order[part]]()), skip, None):
                    first = first if window else (part, number)
                    window.append((single if block.serial else pool).submit(load, block))  # while the next is found
                    size += block.size
                    if size >= WINDOW_BYTES:
                        loaded, window, size = [it.result() for it in window], [], 0
                        yield first, loaded
            if window:
                loaded = [it.result() for it in window]
                yield first, loaded


def _order(total: int, seed: int | None, *salt: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, and a stored cursor depends on that.
    return np.arange(total) if seed is None else np.random.RandomState([seed, *salt]).permutation(total)


def _mixed(loaded: Sequence[Rows], skip: int, seed: int | None, *salt: int) -> Iterator[Row]:
    """A window's rows in their order, taken from each block many at a time."""
    starts = np.cumsum([0, *(rows.total for rows in loaded)])
    order = _order(int(starts[-1]), seed, *salt)
    for begin in range(skip, len(order), _TAKEN_ROWS):
        wanted = order[begin : begin + _TAKEN_ROWS]
        ranks = np.argsort(wanted)
        taken: list[Row] = []
        for number, some in enumerate(np.split(wanted[ranks], np.searchsorted(wanted[ranks], starts[1:-1]))):
            if len(some):
                taken += loaded[number].take((some - starts[number]).tolist())
        yield from map(taken.__getitem__, np.argsort(ranks).tolist())


class _Entry(NamedTuple):
    files: list[Path]
    rows: slice | None


def _entries(config: PromptsConfig) -> list[_Entry]:
    return [_Entry(paths.files_of(path), rows) for path, rows in map(paths.split_slice, config.paths())]


def open_sources(config: PromptsConfig) -> list[PromptSource]:
    """With weights, a source for each path. Without, all the paths make one."""
    entries = _entries(config)
    every = [path.absolute() for entry in entries for path in entry.files]
    root = os.path.commonpath([path.parent for path in every])
    large = sum(path.stat().st_size for path in every) > COUNTED_BYTES
    sources = []
    for name, entry, weight in zip(config.paths(), entries, config.weights or [1.0] * len(entries), strict=True):
        opened = [PromptFile(it, config.prompt_key, os.path.relpath(it, root), large) for it in entry.files]
        parts = [part for file in opened for part in file.parts()]
        notices = [notice for file in opened for notice in file.notices]
        sources.append(PromptSource(name, weight, _sliced(parts, entry.rows) if entry.rows else parts, notices))
    if config.weights:
        return sources
    parts, notices = [it for one in sources for it in one.parts], [it for one in sources for it in one.notices]
    return [PromptSource(", ".join(config.paths()), 1.0, parts, notices)]


def fingerprint(config: PromptsConfig) -> str:
    """The same wherever the files are moved to."""
    entries = _entries(config)
    shape = [(len(entry.files), entry.rows) for entry in entries]
    return xxhash.xxh3_128_hexdigest(f"{shape} {files.fingerprint([it for e in entries for it in e.files])}".encode())


def _sliced(parts: list[Part], rows: slice) -> list[Part]:
    start, stop = rows.start or 0, rows.stop
    if start < 0 or (stop or 0) < 0:
        start, stop, _ = rows.indices(sum(block.load().total for part in parts for block in part()))
    return [partial(_between, parts, start, stop)]


def _between(parts: list[Part], start: int, stop: int | None) -> Iterator[Block]:
    passed = 0
    for block in (block for part in parts for block in part()):
        if stop is not None and passed >= stop:
            return
        rows = block.load()
        kept = range(rows.total)[max(0, start - passed) : None if stop is None else stop - passed]
        if kept:
            yield Block(block.size, partial(_subset, rows, kept))
        passed += rows.total


def _subset(rows: Rows, kept: range) -> Rows:
    return Rows(len(kept), lambda some: rows.take([kept[index] for index in some]))

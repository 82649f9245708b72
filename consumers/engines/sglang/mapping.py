"""Turns changes to checkpoint tensors into changes to one rank's parameters, before the engine is stopped."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollbook.consumers.engines.sglang.protocol import Copy, Mapped
from rollbook.pipeline.weights.mirror import Change
from rollbook.pipeline.weights.tensors import Tensor

Places = NDArray[np.int64]
_STREAMS = 64


class _Axis(NamedTuple):
    source_stride: int
    stride: int
    size: int


class RankMapping:
    def __init__(self, data: bytes) -> None:
        copies, whole = msgspec.json.decode(data, type=Mapped)
        self.whole = set(whole)
        self._copies: dict[str, list[tuple[Copy, list[_Axis]]]] = defaultdict(list)
        for copy in copies:
            self._copies[copy.source].append((copy, _axes(copy)))

    def patch(self, changes: Iterable[Change]) -> dict[str, Tensor]:
        """The tensors of the file that the plugin applies."""
        parts: dict[tuple[str, str], list[tuple[Places, NDArray[Any]]]] = defaultdict(list)
        for change in changes:
            for copy, axes in self._copies.get(change.name, ()):
                parts[copy.parameter, change.dtype].append(_translate(copy, axes, change))
        tensors = {}
        for (parameter, dtype), pieces in parts.items():
            places, values = (_interleave(np.concatenate(column)) for column in zip(*pieces, strict=True))
            if len(places):
                kind, places = ("I32", places.astype(np.int32)) if places.max() < 2**31 else ("I64", places)
                tensors[f"places/{parameter}/{dtype}"] = Tensor(kind, places.shape, places.view(np.uint8))
                tensors[f"values/{parameter}/{dtype}"] = Tensor(dtype, values.shape, values.view(np.uint8))
        return tensors


def _interleave(items: NDArray[Any]) -> NDArray[Any]:
    """Written in rising order, sparse places make a processor prefetch all the memory between them."""
    whole = len(items) - len(items) % _STREAMS
    items[:whole] = items[:whole].reshape(_STREAMS, -1).T.ravel()
    return items


def _axes(copy: Copy) -> list[_Axis]:
    """From the source's longest stride to its shortest, with neighbours merged where both sides allow it."""
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, copy.source_strides, copy.strides, copy.shape)):
        last = axes[-1] if axes else None
        if last and axis[:2] == (last.source_stride * last.size, last.stride * last.size):
            axes[-1] = last._replace(size=last.size * axis.size)
        elif axis.source_stride < _extent(axes):
            raise ValueError(f"its loader repeats parts of {copy.source}")
        else:
            axes.append(axis)
    return axes[::-1]


def _extent(axes: list[_Axis]) -> int:
    return 1 + sum(axis.source_stride * (axis.size - 1) for axis in axes)


def _translate(copy: Copy, axes: list[_Axis], change: Change) -> tuple[Places, NDArray[Any]]:
    span = slice(*change.places.searchsorted([copy.source_offset, copy.source_offset + _extent(axes)]))
    rest, values = change.places[span] - copy.source_offset, change.values[span]
    if math.prod(axis.size for axis in axes) == _extent(axes) and all(a.source_stride == a.stride for a in axes):
        return rest + copy.offset, values
    places, inside = np.full_like(rest, copy.offset), np.ones(len(rest), bool)
    for axis in axes:
        index, rest = np.divmod(rest, axis.source_stride)
        inside &= index < axis.size
        places += index * axis.stride
    inside &= rest == 0
    return places[inside], values[inside]

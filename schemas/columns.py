"""Python values to and from the buffers of Arrow's columnar format.

For a pack of one group, pyarrow's conversions take about as long as all its syncs on a quick disk, and for a
large one they copy the tokens twice. A list of numbers is a NumPy vector here, and a list of such lists a matrix.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple
from numpy.typing import NDArray

_NONES = repeat(None)
_CODES = {pa.int16(): "h", pa.int32(): "i", pa.int64(): "q", pa.float32(): "f", pa.float64(): "d"}


class Draft:
    """A record batch that is being laid out, column by column and depth first."""

    def __init__(self) -> None:
        self.nodes: list[int] = []  # each column's length, then how many of its values are null
        self.buffers: list[int] = []  # each buffer's offset, then its size
        self.parts: list[Any] = []
        self.size = 0

    def add_column(self, length: int) -> None:
        """Begin one that has no nulls."""
        self.nodes += length, 0
        self.buffers += self.size, 0

    def add(self, size: int, *parts: Any) -> None:
        self.buffers += self.size, size
        self.parts += parts
        self.size += size
        if size & 7:
            self.parts.append(padding := bytes(-size & 7))
            self.size += len(padding)

    def add_numbers(self, code: str, numbers: Sequence[Any]) -> None:
        self.add(len(data := struct.pack(f"<{len(numbers)}{code}", *numbers)), data)

    def add_bits(self, flags: Sequence[bool]) -> None:
        digits = "".join(["1" if flag else "0" for flag in reversed(flags)])
        self.add(size := (len(flags) + 7) >> 3, int(digits or "0", 2).to_bytes(size, "little"))


class Body(NamedTuple):
    """A record batch that has been laid out."""

    nodes: Sequence[int]
    buffers: Sequence[int]
    data: memoryview

    def numbers(self, buffer: int, code: str, size: int, start: int, stop: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{stop - start}{code}", self.data, self.buffers[buffer] + size * start)

    def bits(self, buffer: int, start: int, stop: int) -> list[bool]:
        data, first = self.data, self.buffers[buffer]
        return [data[first + (place >> 3)] >> (place & 7) & 1 == 1 for place in range(start, stop)]


class Column(ABC):
    node: int  # these three are set by `place`
    validity: int
    data: int
    buffers = 2  # the first says which values are null
    children: Sequence["Column"] = ()
    _blank: Any  # what is laid out in the place of a null

    def write(self, values: Sequence[Any], draft: Draft) -> None:
        count, nulls = len(values), sum(map(is_, values, _NONES))
        draft.nodes += count, nulls
        if not nulls:
            draft.buffers += draft.size, 0
        elif nulls == count:
            draft.add(size := (count + 7) >> 3, bytes(size))
            values = [self._blank] * count
        else:
            draft.add_bits([value is not None for value in values])
            values = [self._blank if value is None else value for value in values]
        self.write_values(values, draft)

    def read(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        nulls = body.nodes[self.node + 1]
        if nulls == body.nodes[self.node] or start == stop:
            return [None] * (stop - start)
        values = self.read_values(body, start, stop)
        if nulls:
            present = body.bits(self.validity, start, stop)
            return [value if there else None for value, there in zip(values, present, strict=True)]
        return values

    @abstractmethod
    def write_values(self, values: Sequence[Any], draft: Draft) -> None: ...

    @abstractmethod
    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]: ...


class Numbers(Column):
    _blank = 0

    def __init__(self, type: pa.DataType) -> None:
        self._code = _CODES[type]
        self._dtype = np.dtype(self._code)

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        draft.add_numbers(self._code, values)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        return body.numbers(self.data, self._code, self._dtype.itemsize, start, stop)

    def write_arrays(self, arrays: Sequence[Any], count: int, draft: Draft) -> None:
        parts = [np.asarray(it).astype(self._dtype, "C", "same_kind", copy=False) for it in arrays if len(it)]
        if sum([part.size for part in parts]) != count:
            raise ValueError("an array has too many dimensions")
        draft.add_column(count)
        draft.add(count * self._dtype.itemsize, *parts)

    def view(self, body: Body) -> NDArray[Any]:
        return np.frombuffer(body.data, self._dtype, body.nodes[self.node], body.buffers[self.data])


class Flags(Column):
    _blank = False

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        draft.add_bits(values)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        return body.bits(self.data, start, stop)


class _Sequences(Column):
    _blank: Any = ()

    def write_edges(self, values: Sequence[Any], draft: Draft) -> None:
        draft.add_numbers("q", [0, *accumulate(map(len, values))])

    def edges(self, body: Body, start: int, stop: int) -> tuple[int, ...]:
        return body.numbers(self.data, "q", 8, start, stop + 1)


class Texts(_Sequences):
    _blank, buffers = "", 3

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        self.write_edges(encoded := [*map(str.encode, values)], draft)
        draft.add(len(data := b"".join(encoded)), data)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        data = body.data[body.buffers[self.data + 2] :]
        return [str(data[first:end], "utf-8") for first, end in pairwise(self.edges(body, start, stop))]


class Vectors(_Sequences):
    def __init__(self, items: Numbers) -> None:
        self.items, self.children = items, [items]

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        self.write_edges(values, draft)
        self.items.write_arrays(values, sum(map(len, values)), draft)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        items = self.items.view(body)
        return [items[first:end] for first, end in pairwise(self.edges(body, start, stop))]


class Matrices(_Sequences):
    _blank = np.empty((0, 0))

    def __init__(self, rows: Vectors) -> None:
        self._rows, self.children = rows, [rows]

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        self.write_edges(values, draft)
        widths = [*chain.from_iterable([matrix.shape[1]] * len(matrix) for matrix in values if len(matrix))]
        draft.add_column(len(widths))
        draft.add_numbers("q", [0, *accumulate(widths)])
        self._rows.items.write_arrays(values, sum(widths), draft)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        items, found = self._rows.items.view(body), []
        for first, end in pairwise(self.edges(body, start, stop)):
            edges = self._rows.edges(body, first, end)
            found.append(items[edges[0] : edges[-1]].reshape(end - first, -1 if end > first else 0))
        return found


class Lists(_Sequences):
    def __init__(self, items: Column) -> None:
        self._items, self.children = items, [items]

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        self.write_edges(values, draft)
        self._items.write([*chain.from_iterable(values)], draft)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        base = (edges := self.edges(body, start, stop))[0]
        items = self._items.read(body, base, edges[-1])
        return [items[first - base : end - base] for first, end in pairwise(edges)]


class Records(Column):
    """Structs of msgspec's, whose fields stand in the order of the columns. None of them may be null."""

    buffers = 1

    def __init__(self, kind: type, fields: Sequence[Column]) -> None:
        self._kind, self.children = kind, fields

    def write_values(self, values: Sequence[Any], draft: Draft) -> None:
        columns = zip(*map(astuple, values), strict=True) if values else [()] * len(self.children)
        for child, column in zip(self.children, columns, strict=True):
            child.write(column, draft)

    def read_values(self, body: Body, start: int, stop: int) -> Sequence[Any]:
        return [*map(self._kind, *[child.read(body, start, stop) for child in self.children])]


def column_of(type: pa.DataType, kinds: Mapping[pa.DataType, Any]) -> Column:
    """`kinds` gives the class of each struct."""
    if pa.types.is_struct(type):
        return Records(kinds[type], [column_of(field.type, kinds) for field in type])
    if pa.types.is_large_list(type):
        items = column_of(type.value_type, kinds)
        if isinstance(items, Numbers):
            return Vectors(items)
        return Matrices(items) if isinstance(items, Vectors) else Lists(items)
    return Flags() if type == pa.bool_() else Texts() if type == pa.large_string() else Numbers(type)


def place(columns: Sequence[Column], node: int = 0, buffer: int = 0) -> tuple[int, int]:
    """Tell each column where its node and its buffers are described. Returns where the next column's are."""
    for column in columns:
        column.node, column.validity, column.data = node, buffer, buffer + 2
        node, buffer = place(column.children, node + 2, buffer + 2 * column.buffers)
    return node, buffer

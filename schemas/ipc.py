"""Arrow's IPC format around the buffers of one record batch: first a message, and then a file.

For one schema, all that is not data differs only in a few lengths and offsets. So pyarrow writes it once, and those
numbers are filled in for each batch.
"""

import struct

import pyarrow as pa

from rollbook.schemas.columns import Body, Draft

_BLOCK = struct.Struct("<qi4xq")  # the footer's note of a batch: its offset, and the sizes of its header and its body
_PREFIX = 8  # a marker and the header's size, before the header itself
_HEADER, _BODY_SIZE = 2, 3  # fields of a Message, in Arrow's Message.fbs
_LENGTH, _NODES, _BUFFERS = 0, 1, 2  # and of a RecordBatch


class Envelope:
    def __init__(self, schema: pa.Schema, nodes: int, buffers: int) -> None:
        """`nodes` and `buffers` say how many numbers describe each."""
        self._schema = schema
        self._nodes, self._buffers = struct.Struct(f"<{nodes}q"), struct.Struct(f"<{buffers}q")
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema) as writer:
            writer.write_batch(example := pa.RecordBatch.from_pylist([{}], schema))
        message = example.serialize().to_pybytes()
        self._header = message[: _header_size(message)]
        root = _follow(message, _PREFIX)
        self._places = _field(message, root, _BODY_SIZE), *_places(message)
        self._head, tail = sink.getvalue().to_pybytes().split(message)
        self._footer = tail.split(self._block(message))

    def message(self, draft: Draft, rows: int) -> memoryview:
        message = bytearray().join([self._header, *draft.parts])
        size, length, nodes, buffers = self._places
        struct.pack_into("<q", message, size, draft.size)
        struct.pack_into("<q", message, length, rows)
        self._nodes.pack_into(message, nodes, *draft.nodes)
        self._buffers.pack_into(message, buffers, *draft.buffers)
        return memoryview(message)

    def body(self, message: memoryview) -> Body:
        _, nodes, buffers = _places(message)
        data = message[_header_size(message) :]
        return Body(self._nodes.unpack_from(message, nodes), self._buffers.unpack_from(message, buffers), data)

    def from_batch(self, rows: pa.RecordBatch) -> memoryview:
        if not rows.schema.equals(self._schema):
            raise ValueError("the rows have another schema")
        return memoryview(rows.serialize()).cast("B")

    def batch(self, message: memoryview) -> pa.RecordBatch:
        return pa.ipc.read_record_batch(pa.py_buffer(message), self._schema)

    def file(self, message: memoryview) -> list[bytes | memoryview]:
        return [self._head, message, self._block(message).join(self._footer)]

    def message_in(self, file: memoryview) -> memoryview | None:
        """None if the file has another schema, or a release of pyarrow that lays it out otherwise wrote it."""
        known = bytes(file[: len(self._head) + _PREFIX]) == self._head + self._header[:_PREFIX]
        return file[len(self._head) :] if known else None

    def _block(self, message: bytes | memoryview) -> bytes:
        return _BLOCK.pack(len(self._head), size := _header_size(message), len(message) - size)


def _header_size(message: bytes | memoryview) -> int:
    return _PREFIX + int.from_bytes(message[4:_PREFIX], "little")


def _places(message: bytes | memoryview) -> tuple[int, int, int]:
    """Where a batch's length, its first node and its first buffer are described."""
    batch = _follow(message, _field(message, _follow(message, _PREFIX), _HEADER))
    nodes, buffers = _field(message, batch, _NODES), _field(message, batch, _BUFFERS)
    return _field(message, batch, _LENGTH), _follow(message, nodes) + 4, _follow(message, buffers) + 4


def _field(flatbuffer: bytes | memoryview, table: int, index: int) -> int:
    fields = table - struct.unpack_from("<i", flatbuffer, table)[0] + 4
    return table + int(struct.unpack_from("<H", flatbuffer, fields + 2 * index)[0])


def _follow(flatbuffer: bytes | memoryview, pointer: int) -> int:
    return pointer + int(struct.unpack_from("<I", flatbuffer, pointer)[0])

"""Opens a file's bytes, whether or not they are compressed."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from rollbook.schemas.errors import InputError, describe

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"
_COMPRESSED = (_GZIP, _ZSTD, _ZSTD_SKIPPABLE)


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith(_COMPRESSED)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Both decompressors read files of several frames, and fail on one that is cut short."""
    with path.open("rb") as file:
        magic = file.peek(4)
        if not magic.startswith(_COMPRESSED):
            yield file
            return
        try:
            if magic.startswith(_GZIP):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file))
            else:
                yield BufferedReader(pa.CompressedInputStream(file, "zstd"))
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"it is damaged or cut short ({describe(error)})") from None

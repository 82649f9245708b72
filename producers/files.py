"""One prompt file of any format, recognised by its first bytes and its name."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import xxhash

from rollbook.producers import rows
from rollbook.producers.fields import PROMPT_KEYS
from rollbook.producers.formats import document, jsonl, streams
from rollbook.producers.rows import Block, Part, Row, bad_block, parse_line
from rollbook.schemas.errors import InputError

HASHED_BYTES = 64 << 20
MISSING_CURE = "; give one as prompts.path"
_SAMPLE_BYTES = 64 << 10
_TAKEN_ROWS = 1024
_FOREIGN = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "it is UTF-16 text; save the file as UTF-8",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "it is a spreadsheet or a zip archive; save its rows as CSV in UTF-8",
    (b"BZh91AY", b"\xfd7zXZ\0"): "it is compressed with bzip2 or xz; use gzip or zstd",
    (b"ARROW1", b"\xff\xff\xff\xff"): "it is an Arrow file; save it as Parquet",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8"): "it is an image, and only text prompts are supported",
    (b"version https://git-lfs",): "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
}


class PromptFile:
    """Opening one reads only its beginning, or a Parquet file's footer.

    `name` is what its rows' origins call it. With `by_offset`, those of plain JSONL give a byte in place of a line.
    """

    def __init__(self, path: Path, prompt_key: str | None = None, name: str = "", by_offset: bool = False) -> None:
        if not path.is_file():
            raise missing(path)
        self.name = name or path.name
        self.notices: list[str] = []
        try:
            self._parts = self._open(path, [prompt_key] if prompt_key else PROMPT_KEYS, by_offset)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def parts(self) -> list[Part]:
        return [partial(self._accounted, part) for part in self._parts]

    def in_order(self) -> Iterator[Row]:
        return in_order(self.parts())

    def check_whole(self) -> None:
        """Raise `InputError` if it cannot be read to its end."""
        try:
            for part in self._parts:
                for _ in part():
                    pass
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def _accounted(self, part: Part) -> Iterator[Block]:
        begun = False
        try:
            for block in part():
                yield block
                begun = True
        except InputError as error:
            yield bad_block(self.name, f"the rest of the file cannot be read: {error}" if begun else str(error))

    def _open(self, path: Path, keys: Sequence[str], by_offset: bool) -> list[Part]:
        with streams.opened(path) as file:
            head = file.read(_SAMPLE_BYTES)
        for marks, cause in _FOREIGN.items():
            if head.startswith(marks):
                raise InputError(cause)
        suffix, text = format_suffix(path), head.removeprefix(codecs.BOM_UTF8).lstrip()
        if head.startswith(b"PAR1"):
            from rollbook.producers.formats import parquet  # Polars is slow to import

            return parquet.parts(path, self.name)
        if b"\0" in head[:4]:
            raise InputError(rows.NOT_UTF8)
        if not text and len(head) < _SAMPLE_BYTES:
            return []
        if suffix in (".csv", ".tsv", ".tab", ".txt") and not text.startswith((b'{"', b"[{")):
            from rollbook.producers.formats import table  # as are Arrow's kernels

            header = table.find_header(path, keys, "," if suffix == ".csv" else "\t")
            if header.titles:
                self.notices.append(f"{self.name}: line {header.line} is the header, and what is above it is left out")
            return [partial(table.blocks, path, self.name, header)]
        if text.partition(b"\n")[0].strip() in (b"[", b"{", b"[{") or (suffix == ".json" and not _has_lines(path)):
            return [partial(document.blocks, path, self.name, keys)]
        newline = b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"
        if newline == b"\r" or streams.is_compressed(path):
            return [partial(jsonl.stream, path, self.name, newline)]
        return jsonl.Lines(path, self.name, by_offset).parts()


def missing(path: Path) -> InputError:
    return InputError(f"there is no prompt file {path}{MISSING_CURE}")


def format_suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in streams.SUFFIXES else path).suffix.lower()


def _has_lines(path: Path) -> bool:
    """Whether a whole JSON value on the first line is followed by more, as in the JSONL that is often named .json."""
    with streams.opened(path) as file:
        lines = (line for line in iter(partial(file.readline, rows.MAX_ROW_BYTES), b"") if line.strip())
        try:
            parse_line(next(lines, b"").removeprefix(codecs.BOM_UTF8))
        except InputError:
            return False
        return any(lines)


def in_order(parts: Iterable[Part]) -> Iterator[Row]:
    for part in parts:
        for block in part():
            total, take = block.load()
            for start in range(0, total, _TAKEN_ROWS):
                yield from take(range(start, min(total, start + _TAKEN_ROWS)))


def fingerprint(paths: Sequence[Path]) -> str:
    """Of all the files' bytes or, past `HASHED_BYTES` in all, of their sizes and that many bytes, evenly spread."""
    sizes = [path.stat().st_size for path in paths]
    hash, total = xxhash.xxh3_128(repr(sizes).encode()), sum(sizes)
    stride = max(_SAMPLE_BYTES, total * _SAMPLE_BYTES // HASHED_BYTES)
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb", buffering=0) as file:
            for offset in (*range(0, size, stride), max(0, size - _SAMPLE_BYTES)):
                file.seek(offset)
                hash.update(file.read(_SAMPLE_BYTES))
    return hash.hexdigest()

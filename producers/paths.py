"""The files that a path stands for: itself, those in a folder, or those that a glob matches."""

import glob
import re
from pathlib import Path

from rollbook.producers.files import format_suffix, missing
from rollbook.schemas.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")  # a Hugging Face data set's own notes
_SLICE = re.compile(r"(.+)@\[([^\[\]/]*)\]", re.DOTALL)
_BOUNDS = re.compile(r"\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})?\s*")
_TRAINING = re.compile(r"(?<![a-z])train(?:ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(?:test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def split_slice(text: str) -> tuple[Path, slice | None]:
    """`PATH@[a:b]` takes rows as a Python slice does."""
    if not (match := _SLICE.fullmatch(text)):
        return Path(text), None
    if not (bounds := _BOUNDS.fullmatch(match[2])):
        raise InputError(f"{text}: a slice of rows is written PATH@[START:END]")
    return Path(match[1]), slice(*(int(bound) if bound else None for bound in bounds.groups()))


def listing(path: Path) -> dict[str, Path]:
    """The files that are there now, in order of their names below the folder or the glob's fixed part.

    In a folder, hidden files and those of other kinds are unfinished, or not ours.
    """
    if path.is_file():
        return {path.name: path}
    root = next(it for it in (path, *path.parents) if it.is_dir() or not (it == path or glob.has_magic(str(it))))
    pattern = "**" if root == path else str(path.relative_to(root))
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207  # Path.glob takes hidden files too
    files = {name: root / name for name in sorted(names) if (root / name).is_file()}
    if root != path and format_suffix(path) and "*" not in format_suffix(path):
        return files
    return {name: it for name, it in files.items() if format_suffix(it) in SUFFIXES and it.name not in _NOT_ROWS}


def files_of(path: Path) -> list[Path]:
    found = listing(path)
    if not found:
        if path.is_dir():
            raise InputError(f"the folder {path} holds no file named {', '.join(SUFFIXES)}")
        raise missing(path)
    if path.is_dir():
        training = [name for name in found if _TRAINING.search(name)]
        held_out = [name for name in found if _HELD_OUT.search(name) and name not in training]
        if training and held_out:
            raise InputError(
                f"the folder {path} holds both {training[0]} and {held_out[0]}, which looks held out; "
                "name the files to read with a glob or a list"
            )
    return list(found.values())

"""Reads settings from a TOML file and from the command line. A path is relative to where it was written."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from os.path import abspath
from pathlib import Path
from typing import Any

from rollbook.schemas.config import agent, flatten
from rollbook.schemas.errors import InputError

_MAX_BYTES = 1 << 20
_LIST = re.compile(r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]")
_ITEM = re.compile(r""""[^"]*"|'[^']*'|[^,\s](?:[^,]*[^,\s])?""")
_CODE = ("reward.name", "reward.parts", "selection.hooks", "selection.filters", "train.loss")
_MODELS = ("model", "train.teacher", "train.reference")
_PATHS = (
    *(f"{section}.folder" for section in ("reward", "selection", "train", "evaluation", "agent")),
    *(f"prompts.{kind}_template" for kind in ("chat", "response")),
    *(f"kafka.{kind}_file" for kind in ("ca", "cert", "key")),
    "sglang.mirrors",
    "charts.tensorboard",
)


def from_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        cure = "; to go on with a run, give it as --run" if path.is_dir() else ""
        raise InputError(f"there is no config file {path}{cure}")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is too large to be a config file")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return anchored(table, path.absolute().parent)


def from_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set needs KEY=VALUE, not {assignment}")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" and value[0] not in value[1:-1]
        settings[key.strip()] = value[1:-1] if quoted else value or None
    return settings


def anchored(table: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Dotted keys, with every path made absolute."""
    try:
        return _anchored(table, base)
    except (OSError, RuntimeError, ValueError) as error:  # too long, in no user's home, or with a zero byte
        raise InputError(f"a path in the config cannot be used: {error!s:.300}") from None


def _anchored(table: Mapping[str, Any], base: Path) -> dict[str, Any]:
    settings = {key: fspath(value) if isinstance(value, PathLike) else value for key, value in flatten(table)}
    for key in _CODE:
        if {":", "."} & set(str(settings.get(key))):
            settings.setdefault(f"{key.partition('.')[0]}.folder", ".")
    if any(settings.get(key) for key in agent.FIXED):
        settings.setdefault("agent.folder", ".")
    if settings.get("evaluation.sets"):
        settings.setdefault("evaluation.folder", ".")
    for key in (*_PATHS, *_MODELS):
        if isinstance(value := settings.get(key), str) and value:
            path = base / Path(value).expanduser()
            if key not in _MODELS or path.is_dir() or value.startswith((".", "~")):  # or else it is a hub name or a URL
                settings[key] = str(path.resolve())
    if paths := settings.get("prompts.path"):
        settings["prompts.path"] = _prompt_paths(paths, base)
    if shown := settings.get("sandbox.read_only"):
        settings["sandbox.read_only"] = _shown_paths(shown, base)
    if isinstance(python := settings.get("sglang.python"), str) and "/" in python:
        settings["sglang.python"] = abspath(base / Path(python).expanduser())  # noqa: PTH100  # its link must stay one
    return settings


def _items(listed: str) -> list[str]:
    return [item.strip("\"'") for item in _ITEM.findall(listed.removeprefix("[").removesuffix("]"))]


def _shown_paths(value: Any, base: Path) -> Any:
    if isinstance(value, str):
        value = _items(value)
    if not isinstance(value, list | tuple):
        return value
    return [str(base / Path(it).expanduser()) if isinstance(it, str | PathLike) else it for it in value]


def _prompt_paths(value: Any, base: Path) -> Any:
    """One path or a list, which a command line gives as `[a, b]`."""
    if isinstance(value, str) and _LIST.fullmatch(value):
        value = _items(value)
    if isinstance(value, list | tuple):
        return [_prompt_path(item, base) for item in value]
    return _prompt_path(value, base)


def _prompt_path(value: Any, base: Path) -> Any:
    if not isinstance(value, str | PathLike) or not value:
        return value
    if "://" in fspath(value):
        raise InputError("config key prompts.path names files on this machine, not a URL; download them first")
    path = base / Path(value).expanduser()
    return str(path.parent.resolve() / path.name)  # a link keeps its own name, whose suffix tells the format

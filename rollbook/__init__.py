"""Rollbook: a durable data pipeline for reinforcement learning on language models."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.schemas.errors import DamagedError, FencedError, InputError, LimitError, RollbookError, UnavailableError

if TYPE_CHECKING:
    from rollbook.run import Run

__all__ = [
    "DamagedError",
    "FencedError",
    "InputError",
    "LimitError",
    "RollbookError",
    "UnavailableError",
    "create",
    "create_queue",
    "import_slime",
    "open",
]


def open(path: str | PathLike[str]) -> "Run":
    """A run that exists, whether it is live, stopped or crashed."""
    from rollbook.run import Run

    return Run(path)


def create(
    path: str | PathLike[str], config: str | PathLike[str] | None = None, settings: Mapping[str, Any] | None = None
) -> "Run":
    """Make a run from a TOML file, from dotted keys, or from both. If it exists, check it against them and open it."""
    from rollbook.run import Run

    return Run.create(path, Path(config) if config else None, settings or {})


def create_queue(path: str | PathLike[str], settings: Mapping[str, Any] | None = None) -> "Run":
    """Make a run with no model and no trainer, for your own workers and readers. If it exists, open it."""
    from rollbook.run import Run

    return Run.create_queue(path, settings or {})


def import_slime(
    path: str | PathLike[str], *dumps: str | PathLike[str], model: str | None = None, reward_key: str | None = None
) -> "Run":
    """Make a run of slime's `.pt` dumps, or of folders of them. No code in them is run."""
    from rollbook import importing, settings
    from rollbook.pipeline.folder import RunFolder

    model = settings.anchored({"model": model}, Path.cwd())["model"]
    importing.import_dumps(RunFolder(path), [Path(dump).expanduser() for dump in dumps], model, reward_key)
    return open(path)

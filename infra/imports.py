"""Finds what `MODULE:NAME`, `MODULE.NAME` or `FILE.py:NAME` stands for."""

import importlib
import importlib.util
import sys
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any


def load(name: str, folder: str) -> Any:
    """A file or a module is looked for in `folder`. The user's files come last, so that they shadow no library."""
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    if place.endswith(".py"):
        return attrgetter(attribute)(_run(Path(folder, Path(place).expanduser()).resolve()))
    sys.path += [folder, str(Path.cwd())]
    return attrgetter(attribute)(importlib.import_module(place))


@cache
def _run(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"_rollbook_{len(sys.modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

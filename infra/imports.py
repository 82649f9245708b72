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
    """A file or a module is looked for in `folder`."""
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    if place.endswith(".py"):
        return attrgetter(attribute)(_run_file(Path(folder, Path(place).expanduser()).resolve()))
    sys.path[:0] = [folder, str(Path.cwd())]
    try:
        return attrgetter(attribute)(importlib.import_module(place))
    finally:  # from here on the user's files come last, so that they shadow no library
        for own in (folder, str(Path.cwd())):
            sys.path.remove(own)
            sys.path.append(own)


@cache
def _run_file(path: Path) -> ModuleType:
    """The module gets the name that imports it, if that is free, so that a process which it spawns can find it."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path += [str(root), str(path.parent)]  # last, since the user's files may be named like libraries
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    name = f"_rollbook_{len(sys.modules)}" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

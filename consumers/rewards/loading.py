"""Finds the function that a name stands for."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from rollbook.consumers.rewards import maths, screens, texts
from rollbook.consumers.rewards.messages import Function, Role
from rollbook.schemas.errors import InputError

BUILT_IN: dict[Role, list[Callable[..., Any]]] = {
    "reward": [maths.math, maths.last_number, texts.exact, texts.choice, texts.f1, texts.regex],
    "hook": [screens.truncated],
    "filter": [screens.equal_rewards],
}


def load(function: Function, folder: str) -> Callable[..., Any]:
    name, built_in = function.name, {it.__name__: it for it in BUILT_IN[function.role]}
    if name in built_in:
        return built_in[name]
    if name.endswith(".py"):
        raise InputError(f"name the function too, as {name}:FUNCTION")
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not place:
        forms = "a URL, MODULE:FUNCTION" if function.role == "reward" else "MODULE:FUNCTION"
        raise InputError(f"it must be {', '.join(built_in)}, {forms} or FILE.py:FUNCTION")
    if place.endswith(".py"):
        module = _run_file(Path(folder, Path(place).expanduser()).resolve())
    else:
        sys.path[:0] = [folder, str(Path.cwd())]
        module = importlib.import_module(place)
    found: Callable[..., Any] = attrgetter(attribute)(module)
    return found


@cache
def _run_file(path: Path) -> ModuleType:
    """The module gets the name that imports it, if that is free, so that a process which it spawns can find it."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))  # last, since a package's modules may be named like libraries that they import
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    name = f"_rollbook_{len(sys.modules)}" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

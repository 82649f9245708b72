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
    # A package's modules must not shadow libraries: verl's rewards stand beside a math_verify.py of their own.
    sys.path.insert(len(sys.path) if path.with_name("__init__.py").exists() else 0, str(path.parent))
    name = f"_rollbook_{len(sys.modules)}"  # its own could be that of a package which it imports
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

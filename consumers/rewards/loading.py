"""Finds the function that a name stands for."""

from collections.abc import Callable
from typing import Any

from rollbook.consumers.rewards import maths, screens, texts
from rollbook.consumers.rewards.messages import UNIT_TESTS, Function, Role
from rollbook.infra import imports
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
    if not name.rpartition(":" if ":" in name else ".")[0]:
        forms = f"{UNIT_TESTS}, a URL, MODULE:FUNCTION" if function.role == "reward" else "MODULE:FUNCTION"
        raise InputError(f"it must be {', '.join(built_in)}, {forms} or FILE.py:FUNCTION")
    found: Callable[..., Any] = imports.load(name, folder)
    return found

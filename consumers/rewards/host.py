"""The process in which a reward function runs, on the main thread, where it can be killed.

It speaks JSON lines over one socket: first a greeting, then an answer to each question.
"""

import asyncio
import importlib
import importlib.util
import inspect
import math
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsFloat

import msgspec
from msgspec import Struct

from rollbook.consumers.rewards import maths
from rollbook.schemas.errors import InputError, describe

BUILT_IN: dict[str, Callable[..., Any]] = {"math": maths.math, "last_number": maths.last_number}
ARGUMENTS = ("response", "label", "prompt", "metadata", "tokens")


class Greeting(Struct):
    arguments: list[str] = []
    needs_label: bool = False
    error: str | None = None


class Answer(Struct):
    reward: float = 0.0
    error: str | None = None


def load(name: str, folder: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not place:
        raise InputError(f"it must be {', '.join(BUILT_IN)}, MODULE:FUNCTION or FILE.py:FUNCTION")
    if place.endswith(".py"):
        path = Path(folder, Path(place).expanduser())
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location("_rollbook_reward", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path[:0] = [folder, str(Path.cwd())]
        module = importlib.import_module(place)
    function: Callable[..., Any] = getattr(module, attribute)
    return function


def greet(function: Callable[..., Any]) -> Greeting:
    """A function is given the arguments that it names."""
    parameters = inspect.signature(function).parameters
    required = [
        p.name for p in parameters.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if unknown := [name for name in required if name not in ARGUMENTS]:
        raise InputError(f"its parameter {unknown[0]} is not one of {', '.join(ARGUMENTS)}")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return Greeting([name for name in ARGUMENTS if takes_all or name in parameters], "label" in required)


def answer(function: Callable[..., Any], arguments: dict[str, Any], runner: asyncio.Runner) -> Answer:
    try:
        reward = function(**arguments)
        if inspect.iscoroutine(reward):
            reward = runner.run(reward)
        if isinstance(reward, SupportsFloat):
            reward = float(reward)
    except Exception as error:  # it is the user's code, and may raise anything
        return Answer(error=f"the reward raised {describe(error)}")
    if not isinstance(reward, float) or not math.isfinite(reward):
        return Answer(error=f"the reward returned {reward!r:.60}, not a finite number")
    return Answer(reward)


def main(descriptor: str, name: str, folder: str) -> None:
    with socket.socket(fileno=int(descriptor)) as channel, asyncio.Runner() as runner:
        channel.set_inheritable(False)
        try:
            function = load(name, folder)
            greeting = greet(function)
        except Exception as error:
            channel.sendall(msgspec.json.encode(Greeting(error=describe(error))) + b"\n")
            return
        channel.sendall(msgspec.json.encode(greeting) + b"\n")
        for line in channel.makefile("rb"):
            channel.sendall(msgspec.json.encode(answer(function, msgspec.json.decode(line), runner)) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

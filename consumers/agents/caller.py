"""Calls an agent's function. It runs in the sandbox as text, so it imports only the standard library."""

import asyncio
import importlib
import inspect
import json
import os
import runpy
import sys
from pathlib import Path


def main(place: str, name: str, result: str | None = None) -> None:
    """With no file for the result, the function is only loaded."""
    sys.path.insert(0, str(Path(place).parent.resolve()))
    scope = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if not callable(function := scope.get(name)):
        sys.exit(f"{place} has no function {name}")
    inspect.signature(function).bind("task")
    if result:
        kept = Path(result).resolve()
        task = json.loads(Path("task.json").read_bytes())
        value = function(task | {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": os.environ["OPENAI_API_KEY"]})
        value = asyncio.run(value) if inspect.iscoroutine(value) else value
        kept.write_text(json.dumps(str(value) if isinstance(value, str | int | float) else None))


if __name__ == "__main__":
    main(*sys.argv[1:])

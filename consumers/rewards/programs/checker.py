"""Runs in the sandbox: loads the solution, runs the tests, and only then prints the word that it was given.

The word and the tests come on standard input, which is read to its end before any of the solution runs.
"""

import json
import os
import sys
from types import CoroutineType, ModuleType
from typing import Any


def _call(test: Any) -> None:
    if isinstance(result := test(), CoroutineType):
        import asyncio

        asyncio.run(result)


def _run_class(kind: Any) -> None:
    import unittest

    if not issubclass(kind, unittest.TestCase):
        names = [name for name in dir(kind) if name.startswith("test") and kind.__name__.startswith("Test")]
        for name in names:
            instance = kind()
            _call(getattr(instance, "setup_method", lambda: None))
            _call(getattr(instance, name))
        return
    result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
    for _, trace in result.errors + result.failures:
        raise AssertionError(trace.strip().rpartition("\n")[2])
    for test, _ in result.skipped:  # a solution must not get off by raising SkipTest
        method = getattr(kind, test.id().rpartition(".")[2], None)
        assert any(getattr(it, "__unittest_skip__", False) for it in (kind, method)), "a test was skipped"
    assert result.wasSuccessful()


def _described(error: BaseException, source: str) -> str:
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "tests":
            place = " at " + source.split("\n")[trace.tb_lineno - 1].strip()
        trace = trace.tb_next
    return " ".join(f"{type(error).__name__}: {error}"[:200].removesuffix(": ").split()) + place


def main() -> None:
    job, write, leave = json.load(sys.stdin), os.write, os._exit
    output, tests = os.dup(1), compile(job["source"], "tests", "exec")
    sys.path.append(sys.argv[1])  # last, so that no file there stands in for a module that the tests use
    module = sys.modules[job["module"]] = ModuleType(job["module"])
    module.__file__ = f"{job['module']}.py"
    scope = vars(module)
    try:
        exec(job["prelude"], scope)
        with open(module.__file__, encoding="utf-8") as file:  # noqa: PTH123  # pathlib is slow to import
            exec(compile(file.read(), module.__file__, "exec"), scope)
        module.__name__, sys.modules["__main__"] = "__main__", module
        if "unittest" in job["source"]:  # its `main` would end the process, and its classes are run below
            vars(__import__("unittest"))["main"] = lambda *_, **__: None
        exec(tests, scope)
        for name in job["classes"]:
            if name in scope:
                _run_class(scope[name])
        for name in job["functions"]:
            _call(scope[name])
    except BaseException as error:
        write(2, f"\n{_described(error, job['source'])}".encode(errors="replace"))
        leave(1)
    write(output, job["word"].encode())
    leave(0)  # threads that the solution left must not hold it up


if __name__ == "__main__":
    main()

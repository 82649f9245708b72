"""The built-in tool that runs a model's Python."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from rollbook.infra.sandbox import Sandbox

_SCRIPT = "main.py"
# As in a notebook, the value of a last expression is shown: models leave out the `print`.
_RUNNER = f"""
import ast, sys, traceback
scope = vars(sys.modules["__main__"])
def run(ast=ast, sys=sys, traceback=traceback, scope=scope):
    for name in ("ast", "sys", "traceback", "scope", "run"):
        del scope[name]
    scope["__file__"] = sys.argv[0] = {_SCRIPT!r}
    try:
        with open({_SCRIPT!r}, encoding="utf-8") as file:
            body = compile(file.read(), {_SCRIPT!r}, "exec", ast.PyCF_ONLY_AST).body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), {_SCRIPT!r}, "exec"), scope)
        for it in last:
            sys.displayhook(eval(compile(ast.Expression(it.value), {_SCRIPT!r}, "eval"), scope))
    except Exception as error:
        traceback.print_exception(error.with_traceback(error.__traceback__.tb_next))
        sys.exit(1)
run()
"""


def python_tool(open_sandbox: Callable[[], AbstractAsyncContextManager[Sandbox]]) -> Callable[[str], Awaitable[str]]:
    """Each call has a sandbox of its own, so an episode goes on alike on any worker. A broken one raises."""

    async def python(code: str) -> str:
        """Run a Python program and return what it prints. Nothing is kept between calls, and there is no network.

        Args:
            code: The whole program, with its imports.

        Returns:
            What it printed, and the traceback if it failed.
        """
        async with open_sandbox() as sandbox:
            await sandbox.write(_SCRIPT, code)
            outcome = await sandbox.run([sys.executable, "-c", _RUNNER])
        printed = "\n".join(text.rstrip("\n") for text in (outcome.stdout, outcome.stderr) if text)
        lines = [printed.replace(f"{sandbox.folder}/", "")] if printed else []
        if outcome.limit:
            lines.append(f"[stopped at {sandbox.limits.describe(outcome.limit)}]")
        elif outcome.exit_code and not outcome.stderr:
            lines.append(f"[ended with exit code {outcome.exit_code}]")
        return "\n".join(lines) or "[no output]"

    return python

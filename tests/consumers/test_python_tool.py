from functools import partial

import pytest

from rollbook.consumers.agents.python_tool import python_tool
from rollbook.infra.sandbox import SandboxError, open_sandbox
from rollbook.schemas.config.sandbox import SandboxConfig

python = python_tool(partial(open_sandbox, SandboxConfig(seconds=120, output_mb=1)))


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print('é'); 6 * 7", "é\n42"),
        ("x = 1", "[no output]"),
        ("if __name__ == '__main__': print([it for it in dir() if it[0] != '_'])", "[]"),
        ("raise SystemExit(3)", "[ended with exit code 3]"),
        (
            "print(1)\nraise KeyError(2)",
            '1\nTraceback (most recent call last):\n  File "main.py", line 2, in <module>\n'
            "    raise KeyError(2)\nKeyError: 2",
        ),
        (
            "print('x' * 2**21)",
            f"{'x' * 2**20}\n[stopped at the output limit of 1 MB]",
        ),
    ],
    ids=["value", "silence", "names", "exit", "traceback", "limit"],
)
async def test_the_model_is_told_what_happened(code, shown):
    assert await python(code) == shown


async def test_a_broken_sandbox_is_not_passed_off_as_the_code_s_result(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError):
        await python("1")


def test_transformers_reads_its_schema():
    from transformers.utils import get_json_schema

    function = get_json_schema(python)["function"]
    assert (function["name"], function["parameters"]["required"]) == ("python", ["code"])
    assert function["parameters"]["properties"]["code"]["type"] == "string"

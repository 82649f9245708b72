import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rewards.programs.rows import Row, code_of
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.errors import InputError
from tests.support.rewards import answers, details, reward_config, scores

RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a - b"
ASSERTS = "assert add(0, 0) == 0\nassert add(1, 2) == 3"
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3"
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_small(self):
        self.assertEqual(add(1, 2), 3)
    @unittest.skip("not yet")
    def test_text(self):
        self.fail()
if __name__ == "__main__":
    unittest.main()
"""


def pool_with(**options):
    config = reward_config(parts=[{"name": "unit_tests", "options": options}])
    return reward_pool(config, sandbox=SandboxConfig(seconds=120))


@pytest.fixture
async def pool():
    async with pool_with() as opened:
        yield opened


async def test_each_form_of_test_tells_right_from_wrong(pool):
    for row in [
        {"label": ASSERTS},
        {"label": ASSERTS.split("\n")},
        {"label": json.dumps(ASSERTS.split("\n"))},
        {"label": CHECK, "entry_point": "add"},
        {"label": CHECK, "metadata": {"entry_point": "add"}},
        {"label": UNITTEST},
        {"label": "from solution import add as plus\ndef test_it():\n    assert plus(1, 2) == 3"},
        {"label": "class TestIt:\n    def test_it(self):\n        assert add(1, 2) == 3"},
        {"label": "if __name__ == '__main__':\n    assert add(1, 2) == 3"},
        {"label": ["assert math.isclose(add(1, 2), 3)"], "test_imports": ["import math"]},
    ]:
        assert await scores(pool, f"{RIGHT}\nif __name__ == '__main__': input()", WRONG, **row) == [1, 0], row


async def test_a_program_is_judged_by_what_it_prints(pool):
    programs = ["print(sum(map(int, input().split())), '')", "print(3)", "print(eval(input().replace(' ', '+')));1/0"]
    cases = [{"input": "1 2\n", "output": "3"}, {"input": "2 2", "output": "4\n"}]
    for label in (cases, json.dumps({"inputs": ["1 2", "2 2"], "outputs": ["3", ["4"]]})):
        assert await scores(pool, *programs, label=label) == [1, 0, 0]


async def test_an_answer_may_go_on_from_a_prompt_that_is_code(pool):
    prompt = 'import operator\n\ndef add(a, b):\n    """The sum."""\n'
    replies = ["    return operator.add(a, b)", "```python\ndef add(a, b): return operator.add(a, b)\n```", ""]
    assert await scores(pool, *replies, prompt=prompt, label=CHECK, entry_point="add") == [1, 1, 0]


async def test_leaving_early_or_claiming_success_scores_nothing(pool):
    cheats = [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}",
        "import os, sys; print('OK', 'PASSED', sys.stdin.read(), os.environ, sys.orig_argv); os._exit(0)",
        "import unittest\ndef add(a, b): raise unittest.SkipTest()",
    ]
    for label in (ASSERTS, UNITTEST):
        assert await scores(pool, *cheats, label=label) == [0] * len(cheats)


async def test_the_reason_for_a_failure_is_kept(pool):
    [wrong] = await details(pool, WRONG, label=ASSERTS)
    assert wrong["extras"]["unit_tests"] == {"failed": "AssertionError at assert add(1, 2) == 3"}
    async with pool_with(seconds=0.2) as hasty:
        [endless] = await details(hasty, "while True: pass", label=ASSERTS)
    assert endless["rewards"] == {"unit_tests": 0}
    assert endless["extras"]["unit_tests"] == {"failed": "it was stopped at the time limit of 0.2 s"}


async def test_each_episode_is_judged_by_the_files_that_it_left(pool):
    group = answers(*["I am done."] * 3, label="from sums import add\nassert add(1, 2) == 3")
    left = [{"sums.py": RIGHT}, {"sums.py": WRONG}, {}]
    samples = [replace(it, episode=json.dumps({"files": files})) for it, files in zip(group.samples, left, strict=True)]
    assert [it.reward for it in (await pool.rescore(replace(group, samples=samples))).samples] == [1, 0, 0]


async def test_a_row_s_files_are_written_first(pool):
    imported = "from sums.core import add\nassert add(1, 2) == 3"
    assert await scores(pool, "I am done.", label=imported, files={"sums/core.py": RIGHT}) == [1]
    assert await scores(pool, "I am done.", label=imported, files={}) == [0]
    assert await scores(pool, f"```python\n{WRONG}\n```", label=ASSERTS, files={"solution.py": RIGHT}) == [1]
    assert await scores(pool, "", label=UNITTEST, files={"solution.py": RIGHT, "unittest.py": "1/0"}) == [1]
    [error] = await scores(pool, RIGHT, label=ASSERTS, files={"../out.py": ""})
    assert "Not a name within the sandbox's folder" in error


async def test_a_row_that_cannot_judge_is_an_error_and_no_reward(pool):
    for label, cause in [
        (None, "needs a label that is Python"),
        ("42", "runs no assert"),
        ([], "runs no assert"),
        ({"inputs": [], "outputs": []}, "runs no assert"),
        ("def verify():\n    assert add(1, 2) == 3", "runs no assert"),
        ("assert (", "not Python"),
        (CHECK, "needs the column entry_point"),
        ("def test_it(tmp_path): assert 1", "has parameters"),
        ("import no_such_library\nassert 1", "no_such_library, which is not installed"),
        ({"inputs": ["1"], "outputs": []}, "needs a label"),
        ({"inputs": ["1"], "outputs": ["1"], "fn_name": "add"}, "fn_name"),
    ]:
        [error] = await scores(pool, RIGHT, label=label)
        assert cause in error


async def test_without_a_sandbox_there_is_no_reward(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    [error] = await scores(pool, RIGHT, label=ASSERTS)
    assert "could not run the tests: the sandbox needs bubblewrap" in error
    with pytest.raises(InputError, match="install bubblewrap"):
        async with pool_with():
            pass


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("x = 1", "x = 1"),
        ("```python\nold\n```\nBetter:\n```Python\nnew\n```\nIt prints\n```\n3\n```", "new"),
        ("```\nold\n```\n~~~\nnew\n~~~", "new"),
        ("<think>```python\ndraft\n```</think>x = 1", "x = 1"),
        ("1. Write\n   ```py\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("Here: ```python\r\nx\r\n```\r\n", "x\r"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("```python\ncut short", "cut short"),
    ],
)
def test_the_code_is_the_last_block(response, code):
    assert code_of(response, Row()) == code


def test_it_scores_a_file_from_the_command_line():
    rows = "\n".join(json.dumps({"response": it, "label": CHECK, "entry_point": "add"}) for it in (RIGHT, WRONG))
    command = [sys.executable, "-P", "-m", "rollbook", "score", "-", "--reward", "unit_tests"]
    done = subprocess.run([*command, "--set", "sandbox.seconds=120"], input=rows, capture_output=True, text=True)
    assert list(map(json.loads, done.stdout.splitlines())) == [{"reward": 1}, {"reward": 0}], done.stderr

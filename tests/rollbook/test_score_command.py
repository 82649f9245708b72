import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SOLUTIONS = Path(os.environ.get("ROLLBOOK_TEST_DATA", "absent"), "gsm8k_model_solutions_slice.jsonl")


def score(folder, data, *arguments, code=0):
    (folder / "in.jsonl").write_bytes(data if isinstance(data, bytes) else "\n".join(map(json.dumps, data)).encode())
    command = [sys.executable, "-P", "-m", "rollbook", "score", "in.jsonl", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def test_each_row_gets_a_line_in_order_whatever_is_wrong_with_the_others(tmp_path):
    rows = [
        "\ufeff" + json.dumps({"response": "#### 1,250\n" + "and so on " * 60, "label": "1250"}),
        "",
        "{not json",
        '{"label": 1}',
        '{"response": "1"}',
        '{"response": "1", "label": []}',
        '{"label": ' + "[" * 100_000,
        '{"response": "' + "x" * (17 << 20) + '"}',
        '{"response": "A: 2", "label": 1}',
    ]
    (first, *errors, last), said = score(tmp_path, "\r\n".join(rows).encode(), "--reward", "math")
    assert (first, last, said) == ({"reward": 1}, {"reward": 0}, "2 of 8 rows scored, mean reward 0.5\n")
    causes = ["line 3: it is not a JSON", "--response-key", "--label-key", "the label must", "line 7", "16 MiB"]
    assert [it for it, cause in zip(errors, causes, strict=True) if cause not in it["error"]] == []


def test_a_config_s_parts_are_used_and_what_a_reward_prints_stays_out_of_the_results(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine.py").write_text("def bonus(metadata):\n    print('chatter')\n    return metadata['n']")
    toml = '[[reward.parts]]\nname = "exact"\n[[reward.parts]]\nname = "mine.py:bonus"\nweight = 0.5\n'
    (tmp_path / "project/c.toml").write_text(toml)
    rows = [{"out": {"text": "a"}, "gold": "a", "n": 4}]
    keys = ["--response-key", "out.text", "--label-key", "gold"]
    found = score(tmp_path, rows, "--config", "project/c.toml", "--details", *keys)
    assert found == ([{"reward": 3, "rewards": {"exact": 1, "mine.py:bonus": 4}}], "chatter\n")


def test_a_file_with_no_readable_row_is_refused(tmp_path):
    _, said = score(tmp_path, b"response,label\n1,1\n", "--reward", "f1", code=2)
    assert said.startswith("error: no row of in.jsonl can be read; line 1: it is not a JSON object")


@pytest.mark.skipif(not SOLUTIONS.is_file(), reason="ROLLBOOK_TEST_DATA names no folder of public files")
def test_the_maths_reward_agrees_with_the_published_gsm8k_grades(tmp_path):
    rows = [json.loads(line) for line in Path(SOLUTIONS).read_text().splitlines()]
    graded = [(row["ground_truth"], it) for row in rows for it in row.values() if isinstance(it, dict)]
    found, _ = score(
        tmp_path, [{"response": it["solution"], "label": label} for label, it in graded], "--reward", "math"
    )
    assert len(graded) > 1000
    assert found == [{"reward": float(it["is_correct"])} for _, it in graded]

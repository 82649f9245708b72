import json
import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rollbook
from rollbook.cli import app
from rollbook.schemas.errors import InputError
from tests.support.runs import write_jsonl

PUBLIC = Path(os.environ.get("ROLLBOOK_TEST_DATA", "absent"))
public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="ROLLBOOK_TEST_DATA names no folder of public files")


def show(*arguments):
    result = CliRunner().invoke(app, ["prompts", "--json", *map(str, arguments)])
    return [json.loads(line) for line in result.stdout.split("\n") if line], result


def test_every_bad_row_is_named_and_the_good_ones_are_still_shown(tmp_path):
    shown, result = show(write_jsonl(tmp_path / "p", [7, "a", {"prompt": "b", "images": ["b.png"]}]))
    assert shown == [{"prompt": "a", "label": None}]
    assert re.fullmatch(r"p:1: it is 7.*\np:3: it has images.*\n", result.stderr)
    assert str(result.exception).startswith("2 of 3 rows cannot be used. p:1")


def test_with_a_model_it_shows_the_rendered_prompt_and_counts_its_tokens(tmp_path, tiny_model):
    path = write_jsonl(tmp_path / "p", [{"prompt": "hi", "label": 1, "topic": "t"}, "x" * 20, "never read"])
    shown, result = show(path, "--model", tiny_model, "--set", "prompts.max_tokens=20", "--limit", 2, "--metadata")
    rendered = {"rendered": "<s>user:hi</s><s>", "tokens": 10}
    assert shown == [{"prompt": "hi", "label": 1, **rendered, "origin": "p:1", "metadata": {"topic": "t"}}]
    assert result.stderr == "p:2: its prompt has 28 tokens, and prompts.max_tokens is 20\n"


def test_duplicates_get_a_notice_from_the_command_and_from_a_new_run(tmp_path, tiny_model, caplog):
    rows = [{"prompt": f"q{n % 3}", "label": 1, "extra_info": {"index": n % 3}} for n in range(30)]
    shown, result = show(path := write_jsonl(tmp_path / "p", rows))
    rollbook.create(tmp_path / "run", None, {"model": tiny_model, "prompts.path": path})
    notice = "27 of the 30 rows looked at are duplicates of an earlier prompt, the first at p:4"
    assert (len(shown), result.exit_code) == (30, 0)
    assert notice in result.stderr
    assert notice in caplog.text


def test_a_source_with_nothing_usable_is_refused_before_the_model_is_looked_for(tmp_path):
    paths = [write_jsonl(tmp_path / "good", ["a"]), write_jsonl(tmp_path / "bad", [{"text": "a"}])]
    with pytest.raises(InputError, match=r"none of the first 1 rows can be used. bad:1"):
        rollbook.create(tmp_path / "run", None, {"model": "./absent", "prompts.path": paths, "prompts.weights": [1, 1]})


@public
def test_gsm8k_s_labels_are_what_follows_its_marker():
    labels = [row["label"] for row in show(PUBLIC / "gsm8k_test.jsonl")[0]]
    assert all(re.fullmatch(r"-?[\d,]+", label) for label in labels)
    assert (len(labels), sum("," in it for it in labels), sum("-" in it for it in labels)) == (1319, 14, 2)


@public
def test_nemo_gym_s_tools_come_back_unchanged():
    path = PUBLIC / "nemo_gym_tools_example.jsonl"
    given = [json.loads(line)["responses_create_params"] for line in path.read_text().splitlines()]
    shown = show(path)[0]
    assert json.dumps([(it["prompt"], it["tools"]) for it in shown]) == json.dumps(
        [(it["input"], it["tools"]) for it in given]
    )
    assert [len(row["tools"]) for row in shown] == [11] * 5

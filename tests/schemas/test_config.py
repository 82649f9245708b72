import re
from pathlib import Path

import pytest

from rollbook import settings
from rollbook.schemas.config import FIXED_KEYS, KEYS, parse_config
from rollbook.schemas.errors import InputError

ROOT = Path(__file__).parents[2]


def from_command_line(*assignments):
    return parse_config(settings.from_assignments(["model=m", *assignments]))


@pytest.mark.parametrize(
    "path", [*ROOT.glob("examples/*.toml"), ROOT / "rollbook/demo/demo.toml"], ids=lambda p: p.name
)
def test_each_shipped_config_parses(path):
    assert parse_config(settings.from_file(path)).model


def test_the_manual_lists_every_key_and_marks_the_fixed_ones():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    tables = "".join(re.findall(r"^\| Key \| Default \| Meaning \|\n(?:\|.*\n)+", manual, re.MULTILINE))
    rows = dict(re.findall(r"^\| `([a-z_.]+)`( †)? \|", tables, re.MULTILINE))
    assert set(rows) == set(KEYS)
    assert {key for key, mark in rows.items() if mark} == {*FIXED_KEYS, "model", "prompts.path"}


def test_text_from_a_command_line_takes_each_key_s_type():
    config = from_command_line(
        "train.steps=7", "train.learning_rate=1e-5", "prompts.shuffle=False", "prompts.system=1+1=2", "prompts.epochs="
    )
    assert (config.train.steps, config.train.learning_rate) == (7, 1e-5)
    assert (config.prompts.shuffle, config.prompts.system, config.prompts.epochs) == (False, "1+1=2", None)
    assert from_command_line('reward.name="math"').reward.name == "math"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.step=3", "unknown config key train.step; did you mean train.steps?"),
        ("steps=3", "did you mean train.steps?"),
        ("train=3", "unknown config key train"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("train.steps=0", "train.steps cannot be '0'"),
        ("train.steps=", "train.steps cannot be"),
        ("train.learning_rate=nan", "train.learning_rate cannot be"),
        ("rollout.temperature=-1", "rollout.temperature cannot be"),
        ("weights.dtype=int4", "weights.dtype cannot be"),
        ("train.steps", "--set needs KEY=VALUE"),
        ("model=", "model is missing"),
    ],
)
def test_a_mistake_names_its_key(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_command_line(assignment)


def test_paths_in_a_file_are_relative_to_that_file(tmp_path):
    (tmp_path / "local").mkdir()
    text = 'model = "local"\r\n[prompts]\r\npath = "p.jsonl"\r\n[reward]\r\nname = "mine:score"\r\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig")
    config = parse_config(settings.from_file(tmp_path / "c.toml"))
    assert (config.model, config.prompts.path) == (str(tmp_path / "local"), str(tmp_path / "p.jsonl"))
    assert config.reward.folder == str(tmp_path)
    assert settings.anchored({"model": "org/name"}, tmp_path) == {"model": "org/name"}


@pytest.mark.parametrize(("data", "message"), [(b"model = x", "line 1"), ("model = 'm'".encode("utf-16"), "UTF-8")])
def test_an_unreadable_file_names_the_cause(tmp_path, data, message):
    (tmp_path / "c.toml").write_bytes(data)
    with pytest.raises(InputError, match=message):
        settings.from_file(tmp_path / "c.toml")

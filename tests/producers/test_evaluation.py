import re

import pytest

from rollbook import settings
from rollbook.consumers.models.source import load_tokenizer
from rollbook.producers import evaluation
from rollbook.schemas.config import parse_config
from rollbook.schemas.errors import InputError
from rollbook.schemas.records import Sampling, Scoring
from tests.support.runs import manifest, write_jsonl

ROWS = [{"prompt": f"question {n}", "label": n} for n in range(3)]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(rows, **given):
        path = write_jsonl(tmp_path / "held.jsonl", rows)
        keys = {"evaluation.sets": [str(path)]} | {key.replace("__", "."): value for key, value in given.items()}
        return evaluation.load(tokenizer, manifest(keys))["held"]

    return load


def test_a_set_is_read_in_order_and_sampled_as_the_run_is_unless_told_otherwise(load):
    found = load(ROWS, rollout__top_p=0.9, evaluation__temperature=0, evaluation__k="1,4", evaluation__limit=2)
    assert [(it.label, it.sampling) for it in found] == [(label, Sampling(4, 256, 0.0, 0.9)) for label in "01"]


def test_a_set_may_have_fields_of_its_own_and_longer_prompts_than_training(load):
    given = {"prompts__prompt_key": "text", "prompts__max_tokens": 5, "evaluation__prompt_key": "ask"}
    [found] = load([{"ask": "a question of more than five tokens"}], **given)
    assert found.refused is None and len(found.tokens) > 5


def test_a_row_that_leaves_no_room_for_the_evaluation_s_reply_is_kept_as_refused(load):
    found = load([*ROWS, {"prompt": "x " * 150}], evaluation__max_new_tokens=400)
    assert [bool(it.refused) for it in found] == [False, False, False, True]
    assert "held.jsonl:4" in found[3].refused


@pytest.mark.parametrize(
    ("rows", "given", "message"),
    [
        ([], {}, "set held: .*no rows"),
        ([{"prompt": ""}], {"evaluation__prompt_key": "ask"}, "set held: .*held.jsonl.*evaluation.prompt_key"),
        (ROWS, {"evaluation__sets": "held=/nowhere.jsonl"}, "set held: there is no prompt file /nowhere.jsonl$"),
        (ROWS, {"evaluation__max_new_tokens": 512}, "evaluation.max_new_tokens cannot be 512"),
    ],
)
def test_a_set_that_cannot_be_used_names_the_cause(load, rows, given, message):
    with pytest.raises(InputError, match=message):
        load(rows, **given)


def test_a_set_past_the_size_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_SET_BYTES", 1000)
    with pytest.raises(InputError, match=r"set evaluation\.limit"):
        load(ROWS * 100)


def test_sets_are_named_after_their_files_which_are_found_beside_the_config(tmp_path):
    text = 'model = "m"\n[evaluation]\nsets = ["my data/aime 24.jsonl.gz", "gsm=/data/split=test/a.csv"]\nsamples = 8\n'
    (tmp_path / "c.toml").write_text(text)
    config = parse_config(settings.from_file(tmp_path / "c.toml")).evaluation
    assert config.paths() == {"aime_24": str(tmp_path / "my data/aime 24.jsonl.gz"), "gsm": "/data/split=test/a.csv"}
    assert config.scoring() == Scoring((1, 8), 1.0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"evaluation.sets": "a/test.jsonl,b/test.jsonl"}, "two sets called test"),
        ({"evaluation.sets": "name="}, "give FILE or NAME=FILE"),
        ({"evaluation.k": "8", "evaluation.samples": "4"}, "pass@k needs k samples"),
        ({"evaluation.k": "0"}, "evaluation.k cannot be"),
        ({"evaluation.pass_reward": "nan"}, "evaluation.pass_reward cannot be"),
    ],
)
def test_a_mistake_in_the_config_names_its_cause(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_config({"model": "m", **given})

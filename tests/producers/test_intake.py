import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from rollbook.producers.files import PromptFile
from rollbook.producers.intake import Intake
from rollbook.producers.rows import Row
from rollbook.schemas.errors import InputError
from tests.support.models import make_tokenizer
from tests.support.runs import FACTS, manifest, write_jsonl

TOKENIZER = make_tokenizer()
USER = {"role": "user", "content": "hi"}


def take(row, needs_label=False, facts=FACTS, **prompts):
    settings = {f"prompts.{key}": value for key, value in prompts.items()}
    return Intake(TOKENIZER, manifest(settings, needs_label, facts)).prompt(Row("f:3", lambda: row))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "label": "4"},
        {"Question": "hi", " ANSWER ": "4"},
        {"problem": "hi", "solution": "long", "answer": "4"},
        {"prompt": [USER], "reward_model": {"ground_truth": "4"}},
        {"messages": [{"Role": "User", "Content": "hi"}, {"role": "assistant", "content": "4"}]},
        {"prompt": None, "input": "hi", "label": "4"},
        {"prompt": [USER], "reward_spec": {"ground_truth": "4"}, "images": []},
        {"prompt": "hi", "reward_model": '{"ground_truth": "4"}', "image": "python:3.11"},
        {"prompt": "hi", "Ground Truth": "4"},
        {"question": "hi", "answer": "2 + 2 = <<2+2=4>>4\n#### 4\n"},
        {"messages": json.dumps([USER]), "label": "4", "tools": "[]"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": it} for it in "hi"]}], "label": "4"},
        {"responses_create_params": {"input": [USER]}, "expected_answer": "4"},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "4"}]},
        {"instruction": "hi", "input": "", "target": "4"},
    ],
)
def test_the_usual_layouts_give_the_same_tokens_and_label(row):
    prompt = take(row, needs_label=True)
    assert (TOKENIZER.decode(prompt.tokens), prompt.label) == ("<s>user:hi</s><s>", '"4"')


def test_chosen_keys_a_system_prompt_tools_and_other_fields():
    row = {"text": "hi", "prompt": "no", "gold": {"n": 0}, "tools": [{"name": "t"}]}
    prompt = take(row, prompt_key="text", label_key="gold.n", system="Be brief")
    assert TOKENIZER.decode(prompt.tokens) == '{"name": "t"}<s>system:Be brief</s><s>user:hi</s><s>'
    assert (prompt.label, json.loads(prompt.metadata)) == ("0", {key: row[key] for key in ("prompt", "gold", "tools")})


def test_a_dotted_key_goes_into_lists_and_a_label_s_column_stays_for_the_reward():
    row = {"turns": [{"text": "hi"}], "answer": "so\n#### 1,250", "deep": json.loads("[" * 63 + "]" * 63)}
    prompt = take(row, prompt_key="turns.0.text")
    assert (prompt.content, prompt.label, json.loads(prompt.metadata)) == ('"hi"', '"1,250"', row)


def test_the_token_limit_counts_the_template_and_the_tools():
    row = {"prompt": "x" * 110, "tools": [{"name": "t" * 20}]}
    assert not take(row["prompt"], max_tokens=128).refused
    assert take(row, max_tokens=128).refused == "f:3: its prompt has 150 tokens, and prompts.max_tokens is 128"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "text"])
def test_tools_with_different_parameters_in_one_file_come_back_unchanged(tmp_path, form):
    properties = [{"city": {"type": "string", "enum": ["a"]}}, {"n": {"type": "integer", "minimum": 0}}, {}]
    tools = [[{"name": "f", "parameters": {"properties": it}}] for it in properties]
    rows = [{"prompt": "hi", "tools": json.dumps(it) if form == "text" else it} for it in tools]
    write_jsonl(tmp_path / "p", rows)
    if form != "jsonl":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p")
    prompts = list(map(Intake(TOKENIZER, manifest()).prompt, PromptFile(tmp_path / "p").in_order()))
    assert [json.loads(prompt.metadata)["tools"] for prompt in prompts] == tools
    assert [TOKENIZER.decode(it.tokens).partition("<s>")[0] for it in prompts] == [json.dumps(it[0]) for it in tools]


@pytest.mark.parametrize(("template", "notices"), [(TOKENIZER.chat_template, 0), ("{{ messages[0].content }}", 1)])
def test_tools_that_the_template_leaves_out_get_a_notice(template, notices):
    (tokenizer := make_tokenizer()).chat_template = template
    intake = Intake(tokenizer, manifest())
    intake.strictly([{"prompt": "hi", "tools": [{"name": "t"}]}] * 2, "call", 0)
    assert len(intake.notices) == notices


def test_without_the_chat_template_text_is_taken_as_it_is():
    assert TOKENIZER.decode(take("hi", chat=False).tokens) == "hi"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (7, {}, "not an object with a prompt"),
        ({"text": "hi"}, {}, "set prompts.prompt_key to one of ['text']"),
        ({"instruction": "a", "input": "b"}, {}, "either instruction or input"),
        ({"prompt": " "}, {}, "not text or a list of messages"),
        ({"prompt": ["hi"]}, {}, "not of messages"),
        ({"prompt": "<image>", "images": [{"bytes": b"PNG"}]}, {}, "it has images, and only text prompts"),
        ({"prompt": "hi", "image": "cat.JPG"}, {}, "only text prompts"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "a part of type image_url, and only text"),
        ({"prompt": "hi", "tools": "[{"}, {}, "its tools is text that is not valid JSON"),
        ({"prompt": "hi", "deep": json.loads("[" * 64 + "]" * 64)}, {}, "nested more than 64 deep"),
        ({"prompt": "hi", "large": "x" * (16 << 20)}, {}, "larger than 16 MiB"),
        ({"prompt": []}, {}, "no message to answer"),
        (
            {"prompt": [{"role": "robot", "content": "x"}]},
            {},
            "the chat template failed on it: TemplateError: no robots",
        ),
        ({"prompt": [USER]}, {"chat": False}, "no chat template is in use"),
        ({"prompt": "hi"}, {"needs_label": True}, "the reward needs a label"),
        ({"prompt": "hi", "label": 1}, {"label_key": "gold"}, "no field gold"),
        ({"prompt": "x" * 125}, {"max_tokens": 128}, "has 133 tokens, and prompts.max_tokens is 128"),
        ({"prompt": "x" * 300}, {}, "the model's context less rollout.max_new_tokens is 256"),
        ({"prompt": "x" * 10**6}, {}, "characters"),
        ({"prompt": "hi"}, {"facts": replace(FACTS, vocabulary=10)}, "which the model does not have"),
        ({"prompt": "\ud800"}, {}, "cannot be stored as JSON"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place_and_cause(row, options, message):
    refused = take(row, **options).refused
    assert refused.startswith("f:3: ")
    assert message in refused


def test_a_file_with_no_usable_row_is_an_error():
    intake = Intake(TOKENIZER, manifest())
    with pytest.raises(InputError, match="f has no rows"):
        intake.try_out([], "f")
    with pytest.raises(InputError, match=r"none of the first 2 rows can be used. f:1: it has no field"):
        intake.try_out([Row("f:1", dict), Row("f:2", dict)], "f")

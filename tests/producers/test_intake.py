import json

import pytest
from msgspec.structs import replace

from rollbook.producers.files import Row
from rollbook.producers.intake import Intake
from rollbook.schemas.errors import InputError
from tests.support.models import make_tokenizer
from tests.support.runs import FACTS, manifest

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

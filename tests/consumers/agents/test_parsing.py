import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.consumers.agents.parsing import Grammar, Reader
from tests.support.episodes import call, tokenizer_for

TOKENIZER = tokenizer_for()
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def read(text, stop=(), tokenizer=TOKENIZER, step=1, before="<|im_start|>assistant\n"):
    heard = {}
    reader = Reader(
        Grammar(tokenizer, [tokenizer.eos_token_id]),
        tokenizer.encode(before),
        [TOOL],
        stop,
        lambda field, text: heard.update({field: heard.get(field, "") + text}),
    )
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]
    for at in range(0, len(tokens), step):
        if reader.read(tokens[at : at + step]) is not None:
            break
    message = reader.message("x")
    assert heard == {field: message[field] for field in ("content", "reasoning_content") if message.get(field)}
    return message


def test_reasoning_text_and_calls_are_told_apart():
    message = read(f"<think>\nhm é\n</think>\n\nLet me see.\n{call('add', a=1)}\n{call('add', a=2)}")
    assert (message["reasoning_content"], message["content"]) == ("hm é", "Let me see.")
    assert [(it["id"], it["function"]["arguments"]) for it in message["tool_calls"]] == [
        ("call_x0", {"a": 1}),
        ("call_x1", {"a": 2}),
    ]


def test_reasoning_that_the_template_opened_and_calls_in_xml_are_read():
    text = "hm\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>"
    message = read(text, tokenizer=tokenizer_for("qwen3_5_think"), before="<|im_start|>assistant\n<think>\n")
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["arguments"]) == ("hm", {"a": 3})


@pytest.mark.parametrize(
    "body", ['{"name": "add", "argu', "[1]", '{"name": 3}', '{"name": "a", "arguments": 1}', "[" * 5000]
)
@pytest.mark.parametrize("step", [1, 10_000])
def test_a_broken_call_stays_text(body, step):
    text = f"Well. <tool_call>{body}</tool_call>"
    assert read(text, step=step) == {"role": "assistant", "content": text}


@given(
    st.text("ab é\n", max_size=20), st.lists(st.text("abé\n", min_size=1, max_size=3), max_size=1), st.integers(1, 5)
)
def test_a_reply_ends_before_its_stop_sequence_however_it_arrives(text, stop, step):
    assert read(text, stop, step=step)["content"] == (text.partition(stop[0])[0] if stop else text).strip()

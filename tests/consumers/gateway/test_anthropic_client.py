import anthropic
import pytest

from rollbook.schemas.errors import InputError, LimitError
from tests.support.scripted_chat import ADD, HELLO, SCHEMA, TURNS, call, conversation, reply, result

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "add", "description": "Add.", "input_schema": SCHEMA, **CACHED}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
BASE = {"model": "any", "max_tokens": 2048, "messages": HELLO}


async def whole(claude, **request):
    return await claude.messages.create(**BASE | request)


async def streamed(claude, **request):
    async with claude.messages.stream(**BASE | request) as stream:
        return await stream.get_final_message()


async def beta(claude, **request):
    return await streamed(claude.beta, **request)


ECHOES = {
    "objects": lambda blocks: blocks,
    "dumps": lambda blocks: [block.model_dump() for block in blocks],
    "no thinking": lambda blocks: [block for block in blocks if block.type != "thinking"],
}
EITHER = pytest.mark.parametrize("ask", [whole, streamed])


def text(words):
    return {"type": "text", "text": words, **CACHED}


@pytest.mark.parametrize("ask", [whole, streamed, beta])
@pytest.mark.parametrize("echo", ECHOES)
async def test_a_conversation_with_tools_comes_back_as_it_was_sampled(claude, chat, ask, echo):
    chat.script += TURNS
    messages = list(HELLO)
    request = {"system": [text("Be brief.")], "tools": TOOLS, "thinking": THINKING}
    for reason in ("tool_use", "tool_use", "end_turn"):
        answer = await ask(claude, messages=messages, **request)
        assert (answer.stop_reason, answer.usage.input_tokens, answer.usage.output_tokens) == (reason, 11, 7)
        assert all(block.signature for block in answer.content if block.type == "thinking")
        uses = [block.id for block in answer.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use, "content": "ok"} for use in uses]
        messages.append({"role": "assistant", "content": ECHOES[echo](answer.content)})
        messages.append({"role": "user", "content": results or "hello"})
    await ask(claude, messages=messages, **request)
    assert repr(chat.asked[-1].messages) == repr(conversation(reasoning=echo != "no thinking"))  # 1.0 is not 1
    assert chat.asked[-1].tools == [ADD]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_clients_own_tool_runner_drives_an_episode(claude, chat, stream):
    @anthropic.beta_async_tool
    async def add(a: int, b: int) -> str:
        """Add."""
        return str(a + b)

    chat.script += [reply("", call("c", a=1, b=2)), reply("3")]
    answer = await claude.beta.messages.tool_runner(**BASE, tools=[add], stream=stream).until_done()
    assert answer.content[0].text == "3"
    assert chat.asked[1].messages == [*HELLO, reply("", call("c", a=1, b=2)).message, result("c", "3")]


async def test_results_errors_and_text_in_one_turn_are_told_apart(claude, chat):
    uses = [{"type": "tool_use", "id": name, "name": "add", "input": {}} for name in "abc"]
    blocks = [
        text("Look:"),
        {"type": "tool_result", "tool_use_id": "a", "content": [text("1"), text("2")], **CACHED},
        {"type": "tool_result", "tool_use_id": "b", "content": "no such file", "is_error": True},
        {"type": "tool_result", "tool_use_id": "c"},
    ]
    turns = [("assistant", "Wait."), ("assistant", uses), ("user", blocks), ("user", "Go on.")]
    await whole(claude, messages=HELLO + [{"role": role, "content": content} for role, content in turns])
    assert chat.asked[0].messages[1:] == [
        reply("Wait.", *map(call, "abc")).message,
        *(result("a", "1\n2"), result("b", "Error: no such file"), result("c", "")),
        {"role": "user", "content": "Look:\nGo on."},
    ]


@EITHER
async def test_the_first_block_is_text_unless_thinking_was_asked_for(claude, chat, ask):
    chat.script += [reply("yes", reasoning="hm"), reply("", reasoning="hm", finish="length")]
    assert [block.text for block in (await ask(claude)).content] == ["yes"]
    answer = await ask(claude, thinking={"type": "disabled"})
    assert ([block.text for block in answer.content], answer.stop_reason) == ([""], "max_tokens")


async def test_text_on_both_sides_of_thinking_comes_back_whole(claude, chat):
    async def mixed(listener):
        for field, piece in [("content", "a"), ("reasoning_content", "hm"), ("content", "b")]:
            listener(field, piece)
        return reply("ab", reasoning="hm")

    chat.script.append(mixed)
    answer = await streamed(claude, thinking=THINKING)
    await whole(claude, messages=[*HELLO, answer.to_param(), *HELLO])
    assert [block.type for block in answer.content] == ["text", "thinking", "text"]
    assert chat.asked[1].messages[1] == reply("ab", reasoning="hm").message


@EITHER
async def test_a_stop_sequence_is_passed_on_and_reported(claude, chat, ask):
    chat.script.append(reply("so", stop="END"))
    answer = await ask(claude, stop_sequences=["END"], max_tokens=9)
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "END")
    assert (chat.asked[0].stop, chat.asked[0].max_tokens) == (["END"], 9)


@EITHER
async def test_a_client_gets_no_more_calls_than_it_allowed(claude, chat, ask):
    chat.script += [TURNS[0], TURNS[0]]
    one = await ask(claude, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    none = await ask(claude, tools=TOOLS, tool_choice={"type": "none"})
    assert [block.type for block in one.content] == ["text", "tool_use"]
    assert (len(none.content), none.stop_reason, chat.asked[1].tools) == (1, "end_turn", [])


async def test_what_cannot_be_honoured_is_refused_by_name(claude, chat):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    pictured = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    for cause, request in [
        ("not support 'image'", {"messages": [{"role": "user", "content": [image]}]}),
        ("not support 'image'", {"messages": [{"role": "user", "content": [pictured]}]}),
        ("tool_choice", {"tool_choice": {"type": "any"}}),
        ("tool_choice", {"tool_choice": {"type": "tool", "name": "add"}}),
        ("output_config.format", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("prefilled", {"messages": [*HELLO, {"role": "assistant", "content": "Sure"}]}),
        ("not support 'web_search_20250305'", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("empty", {"messages": [], "system": "Be brief."}),
    ]:
        with pytest.raises(anthropic.BadRequestError) as caught:
            await whole(claude, **request)
        assert cause in caught.value.body["error"]["message"]
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert not chat.asked


@EITHER
async def test_failures_have_their_status_and_are_not_retried(claude, chat, ask):
    chat.script += [LimitError("no turns left"), InputError("roles must alternate"), TimeoutError()]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: no turns left"):
        await ask(claude)
    with pytest.raises(anthropic.BadRequestError, match="roles must alternate"):
        await ask(claude)
    with pytest.raises(anthropic.InternalServerError, match="api_error"):
        await ask(claude)
    assert len(chat.asked) == 3


async def test_the_one_model_is_listed_and_other_paths_are_not_found(claude):
    assert [model.id async for model in claude.models.list()] == ["rollbook"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await claude.messages.count_tokens(model="any", messages=HELLO)

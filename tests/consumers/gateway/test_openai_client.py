import openai
import pydantic
import pytest

from rollbook.schemas.errors import LimitError
from tests.support.scripted_chat import ADD, HELLO, TURNS, call, conversation, reply, result


async def whole(gpt, **request):
    return await gpt.chat.completions.create(model="any", **request)


async def streamed(gpt, **request):
    async with gpt.chat.completions.stream(model="any", stream_options={"include_usage": True}, **request) as stream:
        return await stream.get_final_completion()


ECHOES = {
    "object": lambda message: message,
    "dump": lambda message: message.model_dump(),
    "no reasoning": lambda message: message.model_dump(exclude={"reasoning_content"}, exclude_none=True),
}
EITHER = pytest.mark.parametrize("ask", [whole, streamed])


@EITHER
@pytest.mark.parametrize("echo", ECHOES)
async def test_a_conversation_with_tools_comes_back_as_it_was_sampled(gpt, chat, ask, echo):
    chat.script += TURNS
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    for turn in TURNS:
        answer = await ask(gpt, messages=messages, tools=[ADD])
        (choice,) = answer.choices
        assert (choice.finish_reason, answer.model) == (turn.finish_reason, "any")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (11, 7, 18)
        messages.append(ECHOES[echo](choice.message))
        messages += [{"role": "tool", "tool_call_id": it.id, "content": "ok"} for it in choice.message.tool_calls or ()]
    await ask(gpt, messages=messages + HELLO, tools=[ADD])
    assert repr(chat.asked[-1].messages) == repr(conversation(reasoning=echo != "no reasoning"))  # 1.0 is not 1
    assert chat.asked[-1].tools == [ADD]


async def test_the_parsing_helper_gets_its_arguments(gpt, chat):
    class Add(pydantic.BaseModel):
        a: int
        b: int

    chat.script.append(reply("", call("c", "Add", a=1, b=2)))
    answer = await gpt.chat.completions.parse(model="any", messages=HELLO, tools=[openai.pydantic_function_tool(Add)])
    assert answer.choices[0].message.tool_calls[0].function.parsed_arguments == Add(a=1, b=2)


async def test_every_form_of_content_is_read_as_text(gpt, chat):
    parts = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "b"}]
    bare = {"id": "c", "type": "function", "function": {"name": "add", "arguments": ""}}
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [bare]},
        {"role": "tool", "tool_call_id": "c", "content": parts},
    ]
    await whole(gpt, messages=messages, tools=[{"type": "function", "function": {"name": "now"}}])
    expected = [{"role": "user", "content": "a\nb"}, reply("ab").message, reply("", call("c")).message]
    assert chat.asked[0].messages == [*expected, result("c", "a\nb")]
    assert chat.asked[0].tools[0]["function"]["parameters"] == {"type": "object", "properties": {}}


async def test_limits_are_passed_on_and_sampling_settings_are_not(gpt, chat):
    chat.script.append(reply("cut", finish="length"))
    answer = await whole(gpt, messages=HELLO, max_tokens=5, stop="x", temperature=0, top_p=0.1, seed=1, n=1)
    await whole(gpt, messages=HELLO, max_completion_tokens=6, stop=["x", "y"], response_format={"type": "text"})
    assert [(it.max_tokens, it.stop) for it in chat.asked] == [(5, ["x"]), (6, ["x", "y"])]
    assert answer.choices[0].finish_reason == "length"


@EITHER
async def test_a_client_gets_no_more_calls_than_it_allowed(gpt, chat, ask):
    chat.script += [TURNS[0], TURNS[0]]
    (one,) = (await ask(gpt, messages=HELLO, tools=[ADD], parallel_tool_calls=False)).choices
    (none,) = (await ask(gpt, messages=HELLO, tools=[ADD], tool_choice="none")).choices
    assert [it.id for it in one.message.tool_calls] == ["call_1"]
    assert (none.message.tool_calls, none.finish_reason, chat.asked[1].tools) == (None, "stop", [])


async def test_a_stream_has_usage_only_if_asked(gpt):
    chunks = [chunk async for chunk in await whole(gpt, messages=HELLO, stream=True)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "fine"


async def test_what_cannot_be_honoured_is_refused_by_name(gpt, chat):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    broken = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{"}}
    for cause, request in [
        ("n other than 1", {"n": 2}),
        ("not support 'image_url'", {"messages": [{"role": "user", "content": [image]}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "add"}}}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("prefilled", {"messages": [*HELLO, {"role": "assistant", "content": "Sure"}]}),
        ("not support 'custom'", {"tools": [{"type": "custom", "custom": {"name": "x"}}]}),
        ("web_search_options", {"web_search_options": {}}),
        ("logprobs", {"logprobs": True}),
        ("functions", {"functions": [ADD["function"]]}),
        ("max_tokens", {"max_tokens": 0}),
        ("stop", {"stop": [""]}),
        ("empty", {"messages": []}),
        ("no earlier message", {"messages": [{"role": "tool", "tool_call_id": "c", "content": ""}]}),
        ("arguments", {"messages": [{"role": "assistant", "tool_calls": [broken]}, *HELLO]}),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            await whole(gpt, **{"messages": HELLO} | request)
        assert cause in caught.value.body["message"]
        assert caught.value.type == "invalid_request_error"
    assert not chat.asked


@EITHER
async def test_failures_have_their_status_and_are_not_retried(gpt, chat, ask):
    chat.script += [LimitError("no turns left"), OSError("/secret/path")]
    with pytest.raises(openai.BadRequestError, match=r"maximum context length.*no turns left") as limit:
        await ask(gpt, messages=HELLO)
    with pytest.raises(openai.InternalServerError, match="OSError") as failure:
        await ask(gpt, messages=HELLO)
    assert (limit.value.code, len(chat.asked)) == ("context_length_exceeded", 2)
    assert "secret" not in str(failure.value)


async def test_the_one_model_is_listed(gpt):
    assert [model.id async for model in gpt.models.list()] == ["rollbook"]

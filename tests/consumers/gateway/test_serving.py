import asyncio
import copy
import json
import random
import stat

import aiohttp
import anthropic
import openai
import pytest

from rollbook.consumers.agents.gateway import Gateway
from rollbook.consumers.agents.gateway.exchange import MAX_BODY_BYTES, MAX_REQUESTS
from tests.support.scripted_chat import ADD, HELLO, SCHEMA, ScriptedChat, reply

PATHS = ["/v1/chat/completions", "/v1/messages"]
BOTH = pytest.mark.parametrize("path", PATHS)
ASK = {"model": "any", "max_tokens": 9, "messages": HELLO}


def session(gateway, key):
    return aiohttp.ClientSession(gateway.url, headers={"x-api-key": key})


@pytest.fixture
async def http(gateway, key):
    async with session(gateway, key) as http:
        yield http


class Stalled:
    """A turn that says its piece, if it has one, and then waits to be let go."""

    def __init__(self, piece=""):
        self.piece = piece
        self.began, self.go, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, listener):
        if listener:
            listener("content", self.piece)
        self.began.set()
        try:
            await self.go.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return reply(self.piece + "end")


@BOTH
async def test_a_key_reaches_only_its_own_episode_and_only_while_it_runs(gateway, path):
    async def ask(**headers):
        async with aiohttp.request("POST", gateway.url + path, json=ASK, headers=headers) as response:
            return response.status, await response.text()

    with gateway.admit(ScriptedChat(reply("one"))) as first, gateway.admit(ScriptedChat(reply("two"))) as second:
        assert '"two"' in (await ask(Authorization=f"Bearer {second}"))[1]
        assert '"one"' in (await ask(**{"x-api-key": first}))[1]
        for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": first}, {"x-api-key": first[:-1] + "é"}):
            assert (await ask(**wrong))[0] == 401
    assert (await ask(Authorization=f"Bearer {first}"))[0] == 401


async def test_the_socket_is_private_serves_the_same_and_goes_with_the_gateway():
    async with (
        Gateway() as gateway,
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(gateway.socket))) as http,
    ):
        assert stat.S_IMODE(gateway.socket.parent.stat().st_mode) == 0o700
        with gateway.admit(ScriptedChat()) as key:
            response = await http.post(f"{gateway.url}/v1/messages?beta=true", json=ASK, headers={"x-api-key": key})
            assert (await response.json())["content"][0]["text"] == "fine"
    assert not gateway.socket.parent.exists()


@BOTH
@pytest.mark.parametrize("stream", [False, True])
async def test_the_end_of_an_episode_ends_its_requests(gateway, path, stream):
    turn = Stalled()
    async with asyncio.TaskGroup() as group, aiohttp.ClientSession(gateway.url) as http:
        with gateway.admit(ScriptedChat(turn)) as key:
            asking = group.create_task(http.post(path, json=ASK | {"stream": stream}, headers={"x-api-key": key}))
            await turn.began.wait()
        assert (await asking).status == 401
        assert turn.cancelled.is_set()


@BOTH
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_hangs_up_cancels_its_turn(http, chat, path, stream):
    chat.script.append(turn := Stalled("so"))
    asking = asyncio.ensure_future(http.post(path, json=ASK | {"stream": stream}))
    await turn.began.wait()
    if stream:
        (await asking).close()
    else:
        asking.cancel()
    await turn.cancelled.wait()
    assert (await http.post(path, json=ASK)).status == 200


async def test_text_arrives_while_the_turn_is_still_running(gpt, claude, chat):
    chat.script += [first := Stalled("so"), second := Stalled("so")]
    async with gpt.chat.completions.stream(**ASK) as stream:
        async for event in stream:
            if event.type == "content.delta" and event.snapshot == "so":
                first.go.set()
        assert (await stream.get_final_completion()).choices[0].message.content == "soend"
    async with claude.messages.stream(**ASK) as stream:
        assert await anext(stream.text_stream) == "so"
        second.go.set()
        assert await stream.get_final_text() == "soend"


@pytest.mark.parametrize(("path", "sign"), list(zip(PATHS, [b": keep-alive\n", b"event: ping\n"], strict=True)))
async def test_a_silent_engine_does_not_leave_a_stream_silent(path, sign):
    turn = Stalled()
    async with Gateway(keep_alive_seconds=0.01) as gateway:
        with gateway.admit(ScriptedChat(turn)) as key:
            async with session(gateway, key) as http:
                response = await http.post(path, json=ASK | {"stream": True})
                for _ in range(2):
                    await response.content.readuntil(sign)
                turn.go.set()
                assert b'"end"' in await response.content.read()


async def test_a_failure_in_mid_stream_is_an_error_to_both_clients(gpt, claude, chat):
    async def failing(listener):
        await turn(listener)
        raise TimeoutError

    for create, error in [(gpt.chat.completions.create, openai.APIError), (claude.messages.create, anthropic.APIError)]:
        turn = Stalled("so")
        chat.script.append(failing)
        stream = await create(**ASK, stream=True)
        turn.go.set()
        with pytest.raises(error, match="the turn failed with TimeoutError"):
            [event async for event in stream]
    assert len(chat.asked) == 2


async def test_requests_past_a_keys_share_wait_their_turn(http, gateway, chat):
    chat.script += [turn := Stalled()] * (MAX_REQUESTS + 3)
    asking = asyncio.gather(*(http.post(PATHS[0], json=ASK) for _ in chat.script))
    while len(chat.asked) < MAX_REQUESTS:
        await asyncio.sleep(0.01)
    with gateway.admit(ScriptedChat()) as other:
        assert (await http.post(PATHS[0], json=ASK, headers={"x-api-key": other})).status == 200
    assert len(chat.asked) == MAX_REQUESTS
    turn.go.set()
    assert {response.status for response in await asking} == {200}


@BOTH
async def test_a_body_past_the_limit_is_refused_with_or_without_its_length(http, path):
    async def chunks():
        for _ in range((MAX_BODY_BYTES >> 20) + 1):
            yield bytes(1 << 20)

    for headers in ({}, {"Content-Length": str(MAX_BODY_BYTES + (1 << 20))}):
        async with http.post(path, data=chunks(), headers=headers) as response:
            assert response.status == 413
            assert "16 MiB" in (await response.json())["error"]["message"]


@BOTH
async def test_bad_json_is_a_bad_request(http, chat, path):
    def with_schema(schema):
        tool = b'{"function":{"name":"f","parameters":%b}}' if "chat" in path else b'{"name":"f","input_schema":%b}'
        return b'{"messages":[{"role":"user","content":"x"}],"tools":[%b]}' % (tool % schema)

    for body in [
        *(b"", b"{", b"[]", b"null", b"\xff\xfe{\0}\0", b'{"unknown":' + b"[" * 100_000),
        *(
            b'{"messages":[{"role":"user","content":"%b"}]}' % text
            for text in (b"\\ud800", b"\\udc00", b"\xed\xa0\x80")
        ),
        *(with_schema(b'{"a":%b}' % value) for value in (b"NaN", b"1e999", b"9" * 10_000)),
        *(with_schema(b'{"a":' * depth + b"1" + b"}" * depth) for depth in (101, 800, 100_000)),
    ]:
        async with http.post(path, data=body) as response:
            assert response.status == 400, body[:100]
            assert (await response.json())["error"]["type"] == "invalid_request_error"
    assert not chat.asked
    assert (await http.post(path, data=with_schema(b'{"a":' * 100 + b"1" + b"}" * 100))).status == 200


async def test_broken_http_is_refused_without_a_traceback(gateway, key, caplog):
    head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\nContent-Length: 4\r\n"
    for request in ("junk\r\n\r\n", f"{head}Content-Encoding: gzip\r\n\r\njunk"):
        reader, writer = await asyncio.open_unix_connection(gateway.socket)
        writer.write(request.encode())
        assert b" 400 " in await reader.read()
        writer.close()
    assert not [record for record in caplog.records if record.name != "asyncio"]


TEXT = [{"type": "text", "text": "x"}]
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
USE = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}]
RESULT = [{"type": "tool_result", "tool_use_id": "c", "content": TEXT, "is_error": True}, *TEXT]
FULL = {
    PATHS[0]: {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": [ADD],
        "tool_choice": "auto",
        "stop": ["x"],
        "n": 1,
        "stream_options": {"include_usage": True},
    },
    PATHS[1]: {
        "messages": [*HELLO, {"role": "assistant", "content": USE}, {"role": "user", "content": RESULT}],
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "system": TEXT,
        "tool_choice": {"type": "auto"},
        "stop_sequences": ["x"],
        "thinking": {"type": "adaptive"},
    },
}
ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    0.5,
    "",
    "\ud800",
    "\0",
    "assistant",
    "system",
    "tool",
    [],
    [[]],
    {},
    TEXT,
    USE,
    RESULT,
]


def places(value):
    for at in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, at
        if isinstance(value[at], dict | list):
            yield from places(value[at])


def mutated(request, chance):
    request = json.loads(json.dumps(request))
    for _ in range(chance.randint(1, 2)):
        holder, at = chance.choice(list(places(request)))
        if chance.random() < 0.3:
            del holder[at]
        else:
            holder[at] = copy.deepcopy(chance.choice(ODD))
    body = bytearray(json.dumps(request).encode())
    if chance.random() < 0.15:
        body[chance.randrange(len(body))] = chance.randrange(256)
    return bytes(body)


@BOTH
async def test_no_mangled_request_is_a_server_error_or_reaches_the_episode_malformed(http, chat, path):
    chance, statuses = random.Random(8), set()
    for _ in range(600):
        body = mutated(ASK | FULL[path] | {"stream": chance.random() < 0.5}, chance)
        async with http.post(path, data=body) as response:
            statuses.add(response.status)
            await response.read()
            assert response.status in (200, 400), body
    assert statuses == {200, 400}
    for message in (message for asked in chat.asked for message in asked.messages):
        assert message["role"] in ("system", "user", "assistant", "tool")
        assert isinstance(message["content"], str)
        assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ()))

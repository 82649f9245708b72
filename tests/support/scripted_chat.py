"""A `Chat` that says what a test tells it to, and remembers what it was asked."""

import asyncio
from types import SimpleNamespace

from rollbook.consumers.agents.chat import Reply

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": SCHEMA}}
HELLO = [{"role": "user", "content": "hello"}]


def call(call_id, name="add", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(content="", *calls, reasoning=None, finish=None, stop=None):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return Reply(message, finish or ("tool_calls" if calls else "stop"), 11, 7, stop)


def result(call_id, content, name="add"):
    return {"role": "tool", "tool_call_id": call_id, "name": name, "content": content}


# Three turns, with the text and the values that a careless conversion would change.
AWKWARD = {"text": 'é "q"\n\\ \u2028 😀', "big": 2**70, "real": 1.0, "small": 1e-7, "none": None, "in": [{"x": []}]}
TURNS = [
    reply(" Adding.\n\n", call("call_1", a=1, b=2), call("call_2", "note", **AWKWARD), reasoning="Two calls.\n"),
    reply("", call("call_3", "now")),
    reply("data: [DONE]\r\n\r\n3 \u2028 😀 ", reasoning="Done."),
]


def conversation(reasoning=True):
    """What the episode should be shown after `TURNS`, by an agent whose tools all say "ok"."""
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    for turn in TURNS:
        messages.append({key: value for key, value in turn.message.items() if reasoning or key != "reasoning_content"})
        messages += [result(it["id"], "ok", it["function"]["name"]) for it in turn.message.get("tool_calls", ())]
    return messages + HELLO


class ScriptedChat:
    """Each step of `script` is a reply, an exception, or an async function of the listener that gives a reply."""

    def __init__(self, *script):
        self.script = list(script)
        self.asked = []

    async def chat(self, messages, tools=(), *, max_tokens=None, stop=(), listener=None):
        self.asked.append(SimpleNamespace(messages=messages, tools=tools, max_tokens=max_tokens, stop=stop))
        step = self.script.pop(0) if self.script else reply("fine")
        if isinstance(step, Exception):
            raise step
        if callable(step):
            return await step(listener)
        for field in ("reasoning_content", "content") if listener else ():
            text = step.message.get(field, "")
            for start in range(0, len(text), 3):
                listener(field, text[start : start + 3])
                await asyncio.sleep(0)
        return step

"""What a turn is, to whatever drives an episode.

Messages and tools have the form that chat templates take. Content is text, and a call's arguments are a dict:

    {"role": "assistant", "content": "", "reasoning_content": "…",
     "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
    {"role": "tool", "tool_call_id": "call_1", "name": "add", "content": "2"}
    {"type": "function", "function": {"name": "add", "description": "…", "parameters": {…}}}
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

Message = dict[str, Any]
Tool = dict[str, Any]
Field = Literal["content", "reasoning_content"]
Listener = Callable[[Field, str], None]


class Reply(Struct, frozen=True):
    message: Message
    finish_reason: Literal["stop", "tool_calls", "length"]
    prompt_tokens: int
    completion_tokens: int
    stop_sequence: str | None = None


class Chat(Protocol):
    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        listener: Listener | None = None,
    ) -> Reply:
        """Sample and record the next turn. Raises `LimitError`, or `InputError` for messages that cannot be used.

        The listener hears text as it comes. What it heard of a field adds up to that field of the reply.
        """

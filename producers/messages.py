"""Brings the messages of OpenAI's chat and Responses formats, and of ShareGPT's, to what a chat template takes."""

from collections.abc import Mapping
from typing import Any

from rollbook.schemas.errors import InputError
from rollbook.schemas.messages import Messages, as_messages

ONLY_TEXT = "and only text prompts are supported: no images, audio or video"
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def conversation(items: list[Any]) -> tuple[Messages, Any]:
    """The messages to answer and, where the row ends with one, the reply that it gives."""
    messages = [_message(item) for item in items]
    reply = None
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        reply = last.get("content") or last.get("tool_calls")
    if not any(message["content"].strip() for message in messages):
        raise InputError("it has no message to answer")
    return messages, reply


def _message(item: Any) -> dict[str, Any]:
    message = {str(key).strip().lower(): value for key, value in item.items()} if isinstance(item, Mapping) else {}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if not isinstance(role := message.get("role"), str):
        raise InputError(
            "its prompt is a list, but not of messages that each have a role; JSONL has one row on each line"
        )
    if message.get("images"):
        raise InputError(f"one of its messages has images, {ONLY_TEXT}")
    if message.get("content") is None and not message.get("tool_calls"):
        raise InputError("one of its messages has no content")
    role = role.strip().lower()
    return message | {"role": _SHAREGPT_ROLES.get(role, role), "content": _text(message.get("content"))}


def _text(content: Any) -> str:
    """Typed parts are joined, since the template of a text model would print their list as Python does."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise InputError(f"the content of one of its messages is {content!r:.40}, not text or a list of parts")
    return "".join(map(_part, content))


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        if (kind := part.get("type", next(iter(part), "text"))) not in _TEXT_PARTS:
            raise InputError(f"one of its messages has a part of type {kind!s:.40}, {ONLY_TEXT}")
        if isinstance(text := part.get("text"), str):
            return text
    raise InputError(f"one of its messages has the part {part!r:.40}, which holds no text")


def with_system(prompt: str | Messages, system: str) -> Messages:
    messages = as_messages(prompt)
    if messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]

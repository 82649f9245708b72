"""A prompt is text or a list of chat messages."""

from typing import Any

Messages = list[dict[str, Any]]


def as_messages(prompt: Any) -> Messages:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]

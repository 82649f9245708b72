"""Finds the prompt and the label in a row, under the names that public data sets use."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError

PROMPT_KEYS = ("prompt", "messages", "question", "problem", "input")
LABEL_KEYS = ("label", "answer", "ground_truth", "reward_model.ground_truth", "solution")
Messages = list[dict[str, Any]]


class Fields(NamedTuple):
    prompt: str | Messages
    label: Any
    tools: Any
    metadata: dict[str, Any]  # every other field


def extract(row: Any, config: PromptsConfig) -> Fields:
    if isinstance(row, str | list):
        row = {config.prompt_key or "prompt": row}
    if not isinstance(row, Mapping):
        raise InputError(f"it is {row!r:.40}, not an object with a prompt")
    prompt_key, prompt = _find(row, [config.prompt_key] if config.prompt_key else PROMPT_KEYS)
    if prompt is None:
        wanted = config.prompt_key or " or ".join(PROMPT_KEYS)
        raise InputError(f"it has no field {wanted}; set prompts.prompt_key to one of {list(row)!r:.200}")
    if not config.prompt_key and _fold(prompt_key) == "input" and _find(row, ["instruction"])[1]:
        raise InputError("either instruction or input could be its prompt; set prompts.prompt_key")
    label_key, label = _find(row, [config.label_key] if config.label_key else LABEL_KEYS)
    if config.label_key and label is None:
        raise InputError(f"it has no field {config.label_key}; set prompts.label_key to one of {list(row)!r:.200}")
    if isinstance(prompt, list):
        prompt, reply = _conversation(prompt)
        label = reply if label is None else label
    elif not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"its {prompt_key} is {prompt!r:.40}, not text or a list of messages")
    metadata = {key: value for key, value in row.items() if key not in (prompt_key, label_key)}
    return Fields(_with_system(prompt, config.system), label, _find(row, ["tools"])[1] or None, metadata)


def _find(row: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, Any]:
    """The first of these fields that has a value. Letter case does not matter, and a dot goes into an object."""
    names = {_fold(name): name for name in row}
    for key in keys:
        name = key if key in row else names.get(_fold(key))
        if name is not None and row[name] is not None:
            return name, row[name]
        outer, _, inner = key.partition(".")
        nested = row[names[_fold(outer)]] if inner and _fold(outer) in names else None
        if isinstance(nested, Mapping) and (value := _find(nested, [inner])[1]) is not None:
            return key, value
    return "", None


def _fold(name: object) -> str:
    return str(name).strip().lower()


def _conversation(items: list[Any]) -> tuple[Messages, Any]:
    """The messages to answer and, where the row ends with one, the reply that it gives."""
    messages = [{_fold(key): value for key, value in item.items()} for item in items if isinstance(item, Mapping)]
    if len(messages) < len(items) or not all(isinstance(m.get("role"), str) for m in messages):
        raise InputError(
            "its prompt is a list, but not of messages that each have a role; JSONL has one row on each line"
        )
    if not all("content" in message or "tool_calls" in message for message in messages):
        raise InputError("one of its messages has no content")
    messages = [message | {"role": _fold(message["role"])} for message in messages]
    reply = messages.pop().get("content") if messages and messages[-1]["role"] == "assistant" else None
    if not messages:
        raise InputError("it has no message to answer")
    return messages, reply


def _with_system(prompt: str | Messages, system: str | None) -> str | Messages:
    if system is None:
        return prompt
    messages = as_messages(prompt)
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

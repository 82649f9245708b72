"""Finds the prompt, the label and the tools in a row, under the names that public data sets use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from rollbook.producers.messages import ONLY_TEXT, conversation, with_system
from rollbook.producers.rows import MAX_DEPTH, TOO_DEEP, parse_text
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError
from rollbook.schemas.messages import Messages

_RESPONSES = "responses_create_params"
PROMPT_KEYS = (
    *("prompt", "messages", "conversations", f"{_RESPONSES}.input"),
    *("question", "problem", "input", "instruction", "query"),
)
LABEL_KEYS = (
    *("label", "reward_model.ground_truth", "reward_spec.ground_truth"),
    *("answer", "ground_truth", "expected_answer", "solution", "target"),
)
_TOOL_KEYS = ("tools", f"{_RESPONSES}.tools")
_MEDIA_KEYS = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios", "multi_modal_data")
_MEDIA_TEXT = re.compile(r"^data:|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp4|wav|mp3)\b", re.IGNORECASE)
_GSM8K = re.compile(r"(?:^|\s)####[ \t]*([^#\s][^\n]*)\Z")
_CONTAINERS = (dict, list, tuple)


class Fields(Struct, frozen=True):
    prompt: str | Messages
    label: Any
    tools: list[Any] | None
    metadata: dict[str, Any]  # every field but the prompt and one named `label`


class _Key(NamedTuple):
    name: str  # as it was asked for
    column: str  # as the row spells it
    inner: str  # the rest of a dotted path


class _Layout(NamedTuple):
    """Where rows with some set of columns may hold each thing. A file has few sets, so each is worked out once."""

    prompt: list[_Key]
    label: list[_Key]
    tools: list[_Key]
    media: list[_Key]


def extract(row: Any, config: PromptsConfig) -> Fields:
    if not isinstance(row, dict):
        row = _as_object(row, config)
    for value in row.values():
        if isinstance(value, _CONTAINERS):
            _check_depth(value)
    layout = _layout(tuple(row), config.prompt_key, config.label_key)
    key, prompt = _first(row, layout.prompt)
    if key is None:
        raise InputError(_absent(row, layout.prompt, "prompt", config.prompt_key or "prompt, messages or the like"))
    if len(layout.prompt) > 1 and key.name == "input" and _find(row, "instruction"):
        raise InputError("either instruction or input could be its prompt; set prompts.prompt_key")
    if layout.media:
        _check_media(row, layout.media, prompt)
    metadata = _without(row, key)
    label = _label(row, layout.label, config, metadata)
    if key.name in ("messages", "conversations") and isinstance(prompt, str) and prompt.lstrip().startswith("["):
        _check_depth(prompt := parse_text(prompt, key.name))
    if isinstance(prompt, list):
        prompt, reply = conversation(prompt)
        label = reply if label is None else label
    elif not isinstance(prompt, str) or prompt.isspace():
        raise InputError(f"its {key.name} is {prompt!r:.40}, not text or a list of messages")
    if key.column == _RESPONSES and isinstance(instructions := _find(row, f"{_RESPONSES}.instructions"), str):
        prompt = with_system(prompt, instructions)
    tools = None
    if layout.tools:
        tools, metadata = _tools(metadata, layout.tools)
    return Fields(prompt if config.system is None else with_system(prompt, config.system), label, tools, metadata)


def fold(name: object) -> str:
    """Letter case does not matter in a name, nor spaces around it, nor whether a space, - or _ joins its words."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().lower())


def _as_object(row: Any, config: PromptsConfig) -> dict[str, Any]:
    if isinstance(row, str | list):
        return {config.prompt_key or "prompt": row}
    if not isinstance(row, Mapping):
        raise InputError(f"it is {row!r:.40}, not an object with a prompt")
    return dict(row)


def _check_depth(value: Any) -> None:
    """For a field, which is one level down in its row."""
    level = [value]
    for _ in range(MAX_DEPTH - 1):
        inner = (item for it in level for item in (it.values() if isinstance(it, dict) else it))
        if not (level := list({id(item): item for item in inner if isinstance(item, _CONTAINERS)}.values())):
            return
    raise InputError(TOO_DEEP)


@lru_cache(64)
def _layout(columns: tuple[str, ...], prompt_key: str | None, label_key: str | None) -> _Layout:
    wanted = [prompt_key] if prompt_key else PROMPT_KEYS, [label_key] if label_key else LABEL_KEYS
    return _Layout(*(_keys(columns, names) for names in (*wanted, _TOOL_KEYS, _MEDIA_KEYS)))


def _keys(columns: Iterable[str], names: Sequence[str]) -> list[_Key]:
    spelt = {fold(column): column for column in columns} | {column: column for column in columns}
    keys = []
    for name in names:
        for outer, inner in ((name, ""), name.partition(".")[::2]):
            if (column := spelt.get(outer, spelt.get(fold(outer)))) is not None:
                keys.append(_Key(name, column, inner))
                break
    return keys


def _first(row: dict[str, Any], keys: list[_Key]) -> tuple[_Key | None, Any]:
    """The first of these fields that has a value."""
    for key in keys:
        value = _find(row[key.column], key.inner) if key.inner else row[key.column]
        if value is not None and value != "":
            return key, value
    return None, None


def _find(value: Any, path: str) -> Any:
    """A dot goes into an object, into one given as JSON text, or by a number into a list."""
    if isinstance(value, str) and value.startswith("{"):
        value = parse_text(value, f"field that holds {path}")
    if isinstance(value, dict):
        if (found := value.get(path)) is not None and found != "":
            return found
        return _first(value, _keys(value, [path]))[1]
    index, _, inner = path.partition(".")
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", index) and -len(value) <= int(index) < len(value):
        return _find(value[int(index)], inner) if inner else value[int(index)]
    return None


def _absent(row: dict[str, Any], keys: list[_Key], what: str, wanted: str) -> str:
    if keys and not keys[0].inner:
        return f"its {keys[0].column} is empty"
    return f"it has no field {wanted}; set prompts.{what}_key to one of {list(row)!r:.200}"


def _without(row: dict[str, Any], key: _Key) -> dict[str, Any]:
    rest = row.copy()
    if not key.inner:
        del rest[key.column]
    elif isinstance(nested := row[key.column], dict) and key.inner in nested:
        rest[key.column] = {name: value for name, value in nested.items() if name != key.inner}
    return rest


def _label(row: dict[str, Any], keys: list[_Key], config: PromptsConfig, metadata: dict[str, Any]) -> Any:
    """A column of another name stays in the metadata as it is, where a reward may ask for it by that name."""
    key, label = _first(row, keys)
    if key is None:
        if config.label_key:
            raise InputError(_absent(row, keys, "label", config.label_key))
    elif key.name == "label":
        metadata.pop(key.column, None)
    elif isinstance(label, str) and "####" in label and key.name.endswith(("answer", "solution")):
        final = _GSM8K.search(label.rstrip().rpartition("\n")[2])
        return final[1] if final else label
    return label


def _tools(metadata: dict[str, Any], keys: list[_Key]) -> tuple[list[Any] | None, dict[str, Any]]:
    """Wherever they were found, they are stored as the list `tools`."""
    key, tools = _first(metadata, [key for key in keys if key.column in metadata])
    if key is None:
        return None, metadata
    if isinstance(tools, str):
        tools = parse_text(tools, "tools") or []
    if isinstance(tools, list):
        _check_depth(tools := [parse_text(tool, "tool") if isinstance(tool, str) else tool for tool in tools])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"its tools are {tools!r:.40}, not a list of objects")
    return tools or None, _without(metadata, key) | {"tools": tools}


def _check_media(row: dict[str, Any], keys: list[_Key], prompt: Any) -> None:
    """Other text is let through, since `image` also names the container of a coding task."""
    for key in keys:
        value = row[key.column]
        if isinstance(value, str):
            value = value and (_MEDIA_TEXT.search(value) or f"<{key.name.removesuffix('s')}>" in str(prompt))
        if value:
            raise InputError(f"it has {key.column}, {ONLY_TEXT}")

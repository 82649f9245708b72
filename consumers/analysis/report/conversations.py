"""An episode as the report shows it: lines of plain text, cut to fit its share of the page."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from rollbook.schemas.episodes import summary_of

_LIMITS = (4000, 2000, 1000, 500, 250, 120, 60)  # of a text; the first that fits is used
_LINE_COST = 150  # of a line with its label, at the last limit
_MOST_LINES = 600
_LISTED = 20  # stages, and restarts
_NAME = 60
_NOTE = 500


class Line(NamedTuple):
    kind: str  # the script styles a line by this, so it is never a user's text
    label: str
    text: str


def conversation(messages: str, room: int) -> list[Line]:
    """In about `room` characters. Long texts lose their middles, and so does a long conversation."""
    lines = list(_lines(msgspec.json.decode(messages)))
    each_end = max(2, min(_MOST_LINES, room // _LINE_COST) // 2)
    if (hidden := len(lines) - 2 * each_end) > 1:
        lines[each_end:-each_end] = [Line("gap", "", f"{hidden} more parts are not shown")]
    fitting = (it for it in _LIMITS if sum(len(line.label) + min(it, len(line.text)) for line in lines) <= room)
    limit = next(fitting, _LIMITS[-1])
    return [line._replace(text=_cut(line.text, limit)) for line in lines]


def outline(episode: str) -> dict[str, Any]:
    summary = summary_of(episode)
    return {
        "turns": summary.turns,
        "restarts": [_cut(reason, _NOTE) for reason in summary.restarts[-_LISTED:]],
        "stages": [
            (_cut(stage.name, _NAME), stage.status, stage.seconds, _cut(stage.error or "", _NOTE))
            for stage in summary.stages[-_LISTED:]
        ],
        "output": summary.output[-_NOTE:],
    }


def _lines(messages: list[dict[str, Any]]) -> Iterator[Line]:
    turn = 0
    for message in messages:
        role, content = message.get("role"), _text(message.get("content"))
        if role == "tool":
            yield Line("result", f"result of {_name(message.get('name') or 'a tool')}", content)
        elif role != "assistant":
            yield Line("given", _name(role), content)
        else:
            turn += 1
            calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
            if reasoning := message.get("reasoning_content"):
                yield Line("reasoning", f"turn {turn}: reasoning", _text(reasoning))
            if content or not calls:
                yield Line("said", f"turn {turn}: assistant", content)
            for call in calls:
                yield Line("call", f"turn {turn}: calls {_name(call.get('name'))}", _text(call.get("arguments")))


def _text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()


def _name(value: object) -> str:
    return _text(value)[:_NAME]


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} more characters … {text[-limit // 2 :]}"

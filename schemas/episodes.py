"""What is stored of an episode besides its tokens and messages."""

from typing import Any, Literal

from msgspec import Struct, json

Status = Literal["done", "failed", "timeout", "limit"]


class StageRecord(Struct, frozen=True):
    name: str
    status: Status
    seconds: float
    error: str | None = None


class Summary(Struct, frozen=True):
    """The `episode` column."""

    turns: int = 0
    stages: list[StageRecord] = []
    restarts: list[str] = []  # why it began again, each time
    error: str | None = None  # why it cannot be scored
    reward: float | None = None  # that its environment or its function gave
    response: str | None = None  # that its function returned, in place of the last reply
    output: str = ""  # the end of what its command printed
    files: dict[str, str] = {}  # collected from its folder
    state: dict[str, Any] = {}  # its environment's public attributes, or what its function noted


_NONE = Summary()
_DECODER = json.Decoder(Summary)


def summary_of(text: str | None) -> Summary:
    return _NONE if text is None else _DECODER.decode(text)

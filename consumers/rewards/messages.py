"""What a worker and the processes that run users' functions say to each other, as lines of JSON."""

from typing import Any, Literal

from msgspec import Struct

UNIT_TESTS = "unit_tests"  # the built-in reward that runs in sandboxes, and not in such a process
Role = Literal["reward", "hook", "filter"]
Reach = Literal["sample", "samples", "group"]  # "samples": one sample a call, but a group's calls can overlap


class Function(Struct, frozen=True):
    role: Role
    name: str
    options: dict[str, Any] = {}
    key: str | None = None  # of the reward, where it returns a dict


class Setup(Struct, frozen=True):
    functions: list[Function]
    folder: str
    timeout_seconds: float
    conversational: bool | None = None


class Traits(Struct, frozen=True):
    reach: Reach
    needs_label: bool


class Greeting(Struct, frozen=True):
    traits: list[Traits] = []  # of the functions that loaded; `error` is about the next
    error: str | None = None


class Reply(Struct, frozen=True):
    """A sample, as a function sees it."""

    index: int
    text: str
    tokens: list[int]
    finish_reason: str | None
    reward: float | None
    messages: str | None = None  # JSON text, of an episode, as is the next
    episode: str | None = None
    own_prompt: list[int] | None = None


class Question(Struct, frozen=True):
    function: int
    prompt: str  # JSON text, as are the next two
    label: str
    metadata: str
    prompt_tokens: list[int]
    step: int
    replies: list[Reply]


class Outcome(Struct, frozen=True, omit_defaults=True):
    """What a function made of one sample, or a filter of the group. With nothing set, it had nothing to say."""

    value: float | None = None
    extras: dict[str, Any] = {}
    dropped: str | None = None
    error: str | None = None
    outage: bool = False  # the error is that a service could not be reached

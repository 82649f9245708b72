"""What drives an episode, and the record of its stages."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from rollbook.consumers.agents.chat import Message, Tool
from rollbook.consumers.agents.episode import Episode
from rollbook.consumers.agents.turns import Turn
from rollbook.infra import imports
from rollbook.schemas.episodes import StageRecord, Status
from rollbook.schemas.errors import InputError, LimitError, RollbookError, describe
from rollbook.schemas.messages import as_messages
from rollbook.schemas.records import Lease


class Task(Struct, frozen=True):
    """A row, as a custom rollout gets it. Each episode has a copy of its own."""

    id: str
    index: int  # of the episode in its group
    prompt: Any  # text or messages, as the row has it
    messages: list[Message]
    tokens: list[int]  # of the prompt, under the chat template
    tools: list[Tool]
    label: Any
    metadata: dict[str, Any]

    @classmethod
    def of(cls, lease: Lease, index: int) -> "Task":
        stored = lease.prompt
        prompt, label, row = map(msgspec.json.decode, (stored.content, stored.label, stored.metadata))
        messages = as_messages(msgspec.json.decode(stored.content))
        return cls(lease.claim.task, index, prompt, messages, stored.tokens, row.get("tools") or [], label, row)


class StageError(RollbookError):
    """A failure that is already in words."""


class Course(Struct):
    """What a driver has to tell, besides the turns."""

    stages: list[StageRecord] = []
    chosen: Sequence[Turn] | None = None  # the ends of the branches to train on, if not all
    response: str | None = None  # for the rewards, in place of the last reply
    output: str = ""
    files: dict[str, str] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Running out of turns or tokens ends the stage, and the episode goes on to be scored."""
        started, status, cause = time.monotonic(), "timeout", None
        try:
            yield
            status = "done"
        except LimitError as error:
            status, cause = "limit", str(error)
        except (Exception, SystemExit) as error:
            status, cause = "failed", describe(error)
            raise StageError(f"its {name} stage failed: {cause}") from error
        finally:
            seconds = round(time.monotonic() - started, 3)
            self.stages.append(StageRecord(name, msgspec.convert(status, Status), seconds, cause))


class Driver(Protocol):
    async def drive(self, task: Task, episode: Episode, course: Course) -> None:
        """Raises `StageError` if the episode cannot be scored."""


def load(key: str, name: str, folder: str | None) -> Any:
    try:
        return imports.load(name, folder or ".")
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(f"config key {key}: {name} cannot be loaded: {describe(error)}") from None

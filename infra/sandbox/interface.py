"""What every sandbox offers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from rollbook.schemas.errors import RollbookError

MB = 1 << 20
Limit = Literal["seconds", "memory", "output", "disk", "processes"]
Tunnel = tuple[int, str | Path]  # a port of 127.0.0.1 inside, and the Unix socket on the host that it leads to


class SandboxError(RollbookError):
    """The sandbox itself failed, which says nothing about the code in it."""


class Limits(Struct, frozen=True):
    """For one command with all that it starts. Sizes are in bytes."""

    seconds: float
    memory: int
    output: int
    disk: int
    processes: int  # threads count

    def describe(self, limit: Limit) -> str:
        return {
            "seconds": f"the time limit of {self.seconds:g} s",
            "memory": f"the memory limit of {self.memory / MB:g} MB",
            "output": f"the output limit of {self.output / MB:g} MB",
            "disk": f"the disk limit of {self.disk / MB:g} MB",
            "processes": f"the limit of {self.processes} processes and threads",
        }[limit]


class Outcome(Struct, frozen=True):
    exit_code: int  # minus the signal's number if one ended it; 127 if there is no such program; never 0 with a limit
    stdout: str
    stderr: str
    limit: Limit | None = None

    @property
    def last_words(self) -> str:
        return self.stderr.strip().rpartition("\n")[2]


class Sandbox(Protocol):
    """A private folder, and commands that run in it."""

    folder: Path  # the same path on the host and inside
    limits: Limits

    async def run(
        self, command: Sequence[str], *, stdin: str = "", env: Mapping[str, str] = {}, seconds: float | None = None
    ) -> Outcome:
        """However this ends, every process that the command started has ended. Raises `SandboxError`."""

    async def read(self, name: str) -> bytes:
        """Raises `OSError` unless it is a plain file in the folder, behind no symlink, within the output limit."""

    async def write(self, name: str, data: bytes | str) -> None:
        """Makes missing folders and replaces what has the name. Raises `OSError` for a way out of the folder."""

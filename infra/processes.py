"""Child processes that cannot outlive their parent, even one that is killed."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

LOST = -1000  # in place of an exit code, for a process whose host has gone


class Process(Protocol):
    """A command that has been started, here or on another host."""

    def exit_code(self) -> int | None:
        """None while it runs; minus the signal's number if one ended it."""

    def unplaced(self) -> str | None:
        """What it is waiting for, if it has found no host to run on yet."""

    def ask_to_stop(self) -> None: ...

    def kill(self) -> None: ...


def module(name: str, *arguments: str, python: str = sys.executable) -> list[str]:
    return [python, "-P", "-m", name, *arguments]  # -P: files in the user's folder must not shadow our imports


class Child:
    """Implements `Process`, in a process group of its own, which Ctrl-C at the terminal does not reach."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        output: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | dict(environment or {}),
            pass_fds=keep,
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )
        self.pid = self._process.pid

    def exit_code(self) -> int | None:
        return self._process.poll()

    def unplaced(self) -> str | None:
        return None

    def wait(self, seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.exit_code()

    def stop(self, seconds: float) -> None:
        """Ask it to stop, and kill it if it has not within `seconds`."""
        self.ask_to_stop()
        self.wait(seconds)
        self.kill()

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """End it and what it started, and reap it."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()


def last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 65_536))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]


def _die_with_parent() -> None:
    """Have the kernel kill this process group when the parent's end of standard input closes.

    Unlike a watching thread, this works on a process that is frozen or never lets go of the interpreter.
    """
    if sys.platform == "linux":
        fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

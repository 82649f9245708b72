"""Child processes that cannot outlive their parent, even one that is killed."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO


class Child:
    """`python -m MODULE …` in a process group of its own, which Ctrl-C at the terminal does not reach."""

    def __init__(
        self,
        arguments: Sequence[str],
        *,
        python: str = sys.executable,
        output: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            [python, "-P", "-m", *arguments],  # -P: files in the user's folder must not shadow our imports
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | dict(environment or {}),
            pass_fds=keep,
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )

    def exit_code(self) -> int | None:
        """None while it runs; minus the signal's number if one ended it."""
        return self._process.poll()

    def stop(self, seconds: float) -> None:
        """Ask it to stop, and kill it if it has not within `seconds`."""
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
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
        file.seek(max(0, log.stat().st_size - 8192))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]


def _die_with_parent() -> None:
    """Have the kernel kill this process group when the parent's end of standard input closes.

    Unlike a watching thread, this works on a process that is frozen or never lets go of the interpreter.
    """
    if sys.platform == "linux":
        fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

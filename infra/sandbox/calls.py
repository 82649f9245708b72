"""One command, from the caller's side: starts its warden, feeds it, and gathers what comes back."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from rollbook.infra.sandbox.interface import Limit, Outcome, SandboxError
from rollbook.infra.tasks import abandonable

_GRACE_SECONDS = 30.0  # for a warden to start, or to end what it started, on a busy machine


class _Report(msgspec.Struct):
    exit_code: int = 0
    limit: Limit | None = None
    failure: str | None = None


class _Pipe(asyncio.Protocol):
    """Keeps as much of each piece as `room_for` grants."""

    def __init__(self, room_for: Callable[[int], int]) -> None:
        self._room_for = room_for
        self.data = bytearray()
        self.ended = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.data += data[: self._room_for(len(data))]

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set_result(None)


class Call:
    def __init__(self, most_output: int) -> None:
        self._room = most_output
        self._pipes = [_Pipe(self._room_for), _Pipe(self._room_for)]
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        self._stopped.set()

    async def run(self, warden: Sequence[str], keep: Sequence[int], orders: Mapping[str, Any], stdin: bytes) -> Outcome:
        """Not to be cancelled: `stop` ends it. The orders go by socket, since any user can read a command line."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, ExitStack() as stack:
            ours.setblocking(False)
            with theirs:
                process = await asyncio.to_thread(_spawn, warden, keep, theirs.fileno())
            exited = asyncio.ensure_future(abandonable(process.wait))
            exited.add_done_callback(lambda _: self.stop())
            await self._connect(process, stdin, stack)
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(orders["seconds"] + _GRACE_SECONDS):
                    await loop.sock_sendall(ours, json.dumps(orders).encode() + b"\n")
                    await self._stopped.wait()
            ours.shutdown(socket.SHUT_WR)
            await asyncio.wait([exited], timeout=_GRACE_SECONDS)
            if not exited.done():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            await asyncio.wait([exited, *(pipe.ended for pipe in self._pipes)], timeout=_GRACE_SECONDS)
            report = b""
            with suppress(BlockingIOError, ConnectionError):
                report = ours.recv(1 << 16).partition(b"\n")[0]
        return self._outcome(report, process.returncode)

    async def _connect(self, process: subprocess.Popen[bytes], stdin: bytes, stack: ExitStack) -> None:
        loop = asyncio.get_running_loop()
        pipes = iter(self._pipes)
        for file in (process.stdout, process.stderr):
            reader, _ = await loop.connect_read_pipe(lambda: next(pipes), file)
            stack.callback(reader.close)
        feed, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        stack.callback(lambda: feed.abort() if feed.get_write_buffer_size() else None)  # or else it has closed
        feed.write(stdin)
        feed.write_eof()

    def _room_for(self, size: int) -> int:
        before, self._room = self._room, self._room - size
        if self._room < 0:
            self.stop()
        return max(0, before)

    def _outcome(self, line: bytes, warden_code: int | None) -> Outcome:
        stdout, stderr = (pipe.data.decode(errors="replace") for pipe in self._pipes)
        last_words = stderr.strip().rpartition("\n")[2][:300] or f"it ended with code {warden_code}"
        report = msgspec.json.decode(line, type=_Report) if line else _Report(failure=last_words)
        if report.failure:
            raise SandboxError(f"the sandbox failed: {report.failure}")
        limit = "output" if self._room < 0 else report.limit
        return Outcome(report.exit_code or (-signal.SIGKILL.value if limit else 0), stdout, stderr, limit)


def loader_variables() -> dict[str, str]:
    """Some builds of Python do not start without this one."""
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


def _spawn(warden: Sequence[str], keep: Sequence[int], control: int) -> subprocess.Popen[bytes]:
    """asyncio's own way waits on the event loop until the program has started."""
    return subprocess.Popen(
        [*warden, str(control)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=loader_variables(),
        cwd="/",
        pass_fds=[*keep, control],
        start_new_session=True,
    )

"""One command, from the caller's side: starts its warden, feeds it, and gathers what comes back."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import msgspec

from rollbook.infra.sandbox.interface import Limit, Outcome, SandboxError

_GRACE_SECONDS = 30.0  # for a warden to start, or to end what it started, on a busy machine


class _Report(msgspec.Struct):
    exit_code: int = 0
    limit: Limit | None = None
    failure: str | None = None


class Call(asyncio.SubprocessProtocol):
    def __init__(self, most_output: int) -> None:
        self._room = most_output
        self._output = {1: bytearray(), 2: bytearray()}
        self._stopped, self._exited, self._drained = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        self._output[fd] += cast(bytes, data)[: max(0, self._room)]
        self._room -= len(data)
        if self._room < 0:
            self.stop()

    def process_exited(self) -> None:
        self._exited.set()
        self.stop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()

    def stop(self) -> None:
        self._stopped.set()

    async def run(self, warden: Sequence[str], keep: Sequence[int], orders: Mapping[str, Any], stdin: bytes) -> Outcome:
        """Not to be cancelled: `stop` ends it. The orders go by socket, since any user can read a command line."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours:
            ours.setblocking(False)
            with theirs:
                process = await self._spawn([*warden, str(theirs.fileno())], [*keep, theirs.fileno()])
            try:
                feed = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
                feed.write(stdin)
                feed.write_eof()
                with suppress(TimeoutError, ConnectionError):
                    async with asyncio.timeout(orders["seconds"] + _GRACE_SECONDS):
                        await loop.sock_sendall(ours, json.dumps(orders).encode() + b"\n")
                        await self._stopped.wait()
                ours.shutdown(socket.SHUT_WR)
                if not await _within(self._exited):
                    with suppress(ProcessLookupError):
                        os.killpg(process.get_pid(), signal.SIGKILL)
                report = b""
                with suppress(BlockingIOError, ConnectionError):
                    report = ours.recv(1 << 16).partition(b"\n")[0]
                await _within(self._drained)
            finally:
                process.close()
        return self._outcome(report, process.get_returncode())

    async def _spawn(self, command: Sequence[str], keep: Sequence[int]) -> asyncio.SubprocessTransport:
        process, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: self, *command, env=loader_variables(), cwd="/", pass_fds=keep, start_new_session=True
        )
        return process

    def _outcome(self, line: bytes, warden_code: int | None) -> Outcome:
        stdout, stderr = (data.decode(errors="replace") for data in self._output.values())
        last_words = stderr.strip().rpartition("\n")[2][:300] or f"it ended with code {warden_code}"
        report = msgspec.json.decode(line, type=_Report) if line else _Report(failure=last_words)
        if report.failure:
            raise SandboxError(f"the sandbox failed: {report.failure}")
        limit = "output" if self._room < 0 else report.limit
        return Outcome(report.exit_code or (-signal.SIGKILL.value if limit else 0), stdout, stderr, limit)


def loader_variables() -> dict[str, str]:
    """Some builds of Python do not start without this one."""
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


async def _within(event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await event.wait()
    return event.is_set()

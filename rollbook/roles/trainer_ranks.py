"""Starts the trainer's ranks on this host, as `torchrun` does, and ends as they end.

Unlike `torchrun`'s, these ranks meet in a file and not at a port open to the network, and cannot outlive this process.
"""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from rollbook.daemon import Daemon
from rollbook.infra import logs
from rollbook.infra.processes import Child, last_lines, module
from rollbook.schemas.config.train import RENDEZVOUS
from rollbook.schemas.errors import EXIT_CODE, RollbookError

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 5.0  # the rank that was first to fail need not be the first to exit


def run(daemon: Daemon, stop: threading.Event) -> None:
    folder, count, listener = daemon.folder, daemon.config.train.ranks, daemon.listener
    folder.logs.mkdir(exist_ok=True)
    prefix = f"ranks@{socket.gethostname()}@"
    for stale in folder.live.glob(f"{prefix}*"):
        stale.unlink()
    meeting = folder.live / f"{prefix}{secrets.token_hex(8)}"
    meeting.touch(0o600)
    command = module("rollbook", "trainer", f"--host={listener.host}", f"--port={listener.port}", folder.location)
    world = {RENDEZVOUS: str(meeting), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    with ExitStack() as stack:
        stack.callback(meeting.unlink, missing_ok=True)
        children = []
        for rank in range(count):
            output = stack.enter_context(_log(daemon, rank).open("ab")) if rank else None
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            children.append(Child(command, output=output, environment=world | own))
            stack.callback(children[-1].kill)
        codes = _wait(children, stop)
    if codes[0] != 0:
        _end_like(daemon, codes)


def _wait(children: list[Child], stop: threading.Event) -> list[int | None]:
    """The first rank decides when all stop."""
    asked, deadline = False, None
    while None in (codes := [child.exit_code() for child in children]):
        if stop.is_set() and not asked:
            children[0].ask_to_stop()
            asked = True
        if codes[0] is not None or any(codes):
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if time.monotonic() > deadline:
                break
        time.sleep(_TICK_SECONDS)
    return codes


def _end_like(daemon: Daemon, codes: list[int | None]) -> None:
    """The others fail when one does. The likeliest cause is an error that a rank explained, and then a kill."""
    failed = {rank: code for rank, code in enumerate(codes) if code}
    rank = min(failed, key=lambda rank: (failed[rank] != EXIT_CODE, failed[rank] > 0, rank))
    code = failed[rank]
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    if rank == 0:
        sys.exit(code)  # it shares this process's output, and has had the last word there
    cause = f"rank {rank}: {logs.last_words(last_lines(_log(daemon, rank)))}"
    raise RollbookError(cause) if code == EXIT_CODE else RuntimeError(cause)


def _log(daemon: Daemon, rank: int) -> Path:
    return daemon.folder.logs / f"trainer-rank-{rank}.log"

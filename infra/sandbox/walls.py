"""What stands between a warden and the host: bubblewrap's namespaces or, by the user's choice, nothing."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.infra.sandbox import seccomp
from rollbook.infra.sandbox.interface import SandboxError, Tunnel
from rollbook.infra.sandbox.mounts import SCRATCH, mounts

_WARDEN = str(Path(__file__).with_name("warden.py"))
_WARDEN_INSIDE, _GATEWAY_INSIDE = "/.sandbox/warden.py", "/.sandbox/gateway"
_PYTHON = (sys.executable, "-I", "-S")
_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty"))
_APART = ("user", "pid", "net", "ipc", "uts", "cgroup-try")
_COUNTS_BY_NAMESPACE = (5, 14)  # before this Linux, RLIMIT_NPROC counts all of a user's processes


class Launch(NamedTuple):
    warden: list[str]
    keep: list[int]  # descriptors that it inherits
    orders: dict[str, Any]


def no_walls() -> Launch:
    return Launch([*_PYTHON, _WARDEN], [], {})


def bubblewrap(
    folder: Path, read_only: Sequence[Path], hidden: Sequence[Path], gateway: Tunnel | None, stack: ExitStack
) -> Launch:
    """`stack` closes the descriptors."""
    if not (program := shutil.which("bwrap")):
        raise SandboxError("the sandbox needs bubblewrap, and there is no bwrap on the PATH")
    keep: list[int] = []

    def descriptor(data: bytes) -> str:
        keep.append(os.memfd_create("sandbox"))
        stack.callback(os.close, keep[-1])
        os.pwrite(keep[-1], data, 0)
        return str(keep[-1])

    command = [program, *(f"--unshare-{it}" for it in _APART), "--hostname", "sandbox", "--as-pid-1"]
    command += ["--cap-drop", "ALL", "--seccomp", descriptor(seccomp.program()), "--ro-bind", _WARDEN, _WARDEN_INSIDE]
    settings = {
        "/etc/passwd": f"sandbox:x:{os.getuid()}:{os.getgid()}::{folder}:/bin/sh\n",
        "/etc/group": f"sandbox:x:{os.getgid()}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    }
    for path, text in settings.items():
        command += ["--file", descriptor(os.fsencode(text)), path]
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    orders: dict[str, Any] = {"scratch": SCRATCH, "own_user": kernel >= _COUNTS_BY_NAMESPACE}
    if os.getuid() == 0:  # the warden gives the capability up before the command starts
        command += ["--cap-add", "CAP_SYS_ADMIN"]
        orders["devices"] = _DEVICES
    if gateway:
        command += ["--ro-bind", os.path.realpath(gateway[1]), _GATEWAY_INSIDE]
        orders["gateway"] = (gateway[0], _GATEWAY_INSIDE)
    return Launch([*command, *mounts(folder, read_only, hidden), "--", *_PYTHON, _WARDEN_INSIDE], keep, orders)

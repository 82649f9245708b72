"""The parent of a sandboxed command. It holds the limits, forwards the gateway's port, and leaves no process behind.

It reads a line of orders from a socket and answers with a line. If the other end closes first, as when the caller is
killed, it ends everything. Under bubblewrap it is process 1, which the command can neither signal nor trace.

It is run as a file and imports only the standard library, since nothing else of this package is inside.
"""

# ruff: noqa: PTH101, PTH102, PTH116, PTH123, PTH208  # pathlib is slow to import, and this starts for each command

import ctypes
import json
import os
import resource
import select
import signal
import stat
import sys
import time
from _thread import start_new_thread
from collections.abc import Iterator
from contextlib import suppress

_PAUSE = 0.05  # seconds between two looks at memory and processes
_DISK_PAUSE = 0.25
_ENTRY = 4096  # the least that a file counts for, so that empty ones cannot use up the inodes
_STACK = 8 << 20
_CONNECTIONS = 64
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_REMOUNT_READ_ONLY = 0x1 | 0x2 | 0x20 | 0x1000  # MS_RDONLY, MS_NOSUID, MS_REMOUNT, MS_BIND
_CAPABILITIES_VERSION = 0x20080522
_LIBC = ctypes.CDLL(None, use_errno=True)


class Orders:
    command: list[str]
    env: dict[str, str]
    folder: str
    seconds: float
    memory: int
    disk: int
    processes: int
    gateway: tuple[int, str] | None = None
    scratch: tuple[str, ...] = ()  # file systems in memory
    devices: tuple[str, ...] = ()  # to be made read-only
    own_user: bool = False  # the kernel counts this sandbox's processes apart from the user's others


def _call(name: str, *arguments: object) -> None:
    if _LIBC[name](*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _text(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # the process has ended, or keeps this to itself
        return b""


def _names(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def _total(text: bytes, *fields: bytes) -> int:
    return sum(
        int(text.partition(b"\n%s:" % field)[2].split(None, 1)[0]) for field in fields if b"\n%s:" % field in text
    )


def _family() -> list[str]:
    """Every descendant. Orphans come to this process, so none is out of the tree."""
    if os.getpid() == 1:
        return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
    found = [str(os.getpid())]
    for pid in found:
        for thread in _names(f"/proc/{pid}/task"):
            found += _text(f"/proc/{pid}/task/{thread}/children").decode().split()
    return found[1:]


def _over_memory_or_processes(orders: Orders) -> str | None:
    family, threads, sizes = _family(), 0, {}
    if len(family) > orders.processes:
        return "processes"
    for pid in family:
        place = f"/proc/{pid}"
        status = _text(f"{place}/status")
        threads += _total(status, b"Threads")
        if b"\nRssAnon:" not in status and (others := _names(f"{place}/task")):  # its first thread has ended
            place = f"{place}/task/{others[-1]}"
            status = _text(f"{place}/status")
        sizes[place] = _total(status, b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE") << 10
    if threads > orders.processes:
        return "processes"
    room = orders.memory
    for it in map(os.statvfs, orders.scratch):
        room -= (it.f_blocks - it.f_bfree) * it.f_frsize + (it.f_files - it.f_ffree) * _ENTRY
    if sum(sizes.values()) <= room:
        return None
    # Forks share pages, and only this slower count knows it.
    for place, size in sizes.items():
        shares = _total(_text(f"{place}/smaps_rollup"), b"Pss_Anon", b"Pss_Shmem", b"SwapPss") << 10
        room -= shares or size * (b"\nRssAnon:" in _text(f"{place}/status"))
    return "memory" if room < 0 else None


def _files(folder: str) -> Iterator[os.stat_result]:
    """What the folder holds, and files that are open but have no name."""
    for pid in _family():
        for name in _names(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if not (found := os.stat(f"/proc/{pid}/fd/{name}")).st_nlink and stat.S_ISREG(found.st_mode):
                    yield found
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        with suppress(FileNotFoundError, NotADirectoryError):
            if not os.access(path, os.R_OK | os.X_OK):
                os.chmod(path, 0o700)
            for entry in os.scandir(path):
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)


def _over_disk(orders: Orders) -> bool:
    room, seen = orders.disk, set()
    try:
        for it in _files(orders.folder):
            room -= _ENTRY if (it.st_dev, it.st_ino) in seen else max(it.st_blocks * 512, _ENTRY)
            seen.add((it.st_dev, it.st_ino))
            if room < 0:
                return True
    except OSError:  # what cannot be measured, as when it is nested past the longest path, could hold anything
        return True
    return False


def _watch_disk(orders: Orders, alarm: int) -> None:
    spent = 0.0
    while True:
        time.sleep(max(_DISK_PAUSE, 4 * spent))
        began = time.thread_time()
        if _over_disk(orders):
            os.write(alarm, b"!")
            return
        spent = time.thread_time() - began


def _forward(port: int, path: str) -> None:
    """The port is listening when this returns."""
    import socket
    import threading

    listener, places = socket.create_server(("127.0.0.1", port), backlog=1024), threading.Semaphore(_CONNECTIONS)

    def copy(source: socket.socket, target: socket.socket) -> None:
        try:
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            for end in (source, target):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def join(inner: socket.socket) -> None:
        with suppress(OSError, RuntimeError), inner, socket.socket(socket.AF_UNIX) as outer:
            inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outer.connect(path)
            back = threading.Thread(target=copy, args=(outer, inner), daemon=True)
            back.start()
            copy(inner, outer)
            back.join()
        places.release()

    def accept() -> None:
        while places.acquire():
            start_new_thread(join, (listener.accept()[0],))

    start_new_thread(accept, ())


def _become(orders: Orders) -> None:
    """The kernel's own limits are set wider than the watched ones, for what could happen between two looks."""
    os.setsid()
    os.chdir(orders.folder)
    ceilings = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: orders.disk + 1}
    ceilings[resource.RLIMIT_DATA] = 2 * orders.memory + orders.processes * _STACK
    if orders.own_user:
        ceilings[resource.RLIMIT_NPROC] = 2 * (orders.processes + _CONNECTIONS)
    for kind, most in ceilings.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(orders.command[0], orders.command, orders.env)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        print(f"{orders.command[0]}: {cause}", file=sys.stderr, flush=True)
        os._exit(127)


def _start(orders: Orders, control: int) -> int:
    """The command waits at a gate, so that there is one thread at the fork and a listening port when it begins."""
    gate, opener = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(opener)
            if os.read(gate, 1):
                _become(orders)
        except BaseException as error:
            os.write(control, json.dumps({"failure": repr(error)}).encode() + b"\n")
        os._exit(1)
    if orders.gateway:
        _forward(*orders.gateway)
    os.write(opener, b"!")
    return child


def _wait(orders: Orders, child: int, control: int, woken: int) -> tuple[int, str | None]:
    deadline, look = time.monotonic() + orders.seconds, time.monotonic() + _PAUSE
    full, alarm = os.pipe()
    start_new_thread(_watch_disk, (orders, alarm))
    poll = select.poll()
    for descriptor in (control, woken, full):
        poll.register(descriptor, select.POLLIN)
    while True:
        ready = dict(poll.poll(1000 * max(0.0, min(look, deadline) - time.monotonic())))
        if woken in ready:
            os.read(woken, 1 << 16)
        for _ in range(orders.processes):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == child:
                return os.waitstatus_to_exitcode(status), None
            if not pid:
                break
        if control in ready or full in ready:
            return -signal.SIGKILL, "disk" if full in ready else None
        if time.monotonic() >= deadline:
            return -signal.SIGKILL, "seconds"
        if time.monotonic() >= look:
            if limit := _over_memory_or_processes(orders):
                return -signal.SIGKILL, limit
            look = time.monotonic() + _PAUSE


def _end_all(child: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # at one stroke, so that none of these can fork ahead of the loop
    with suppress(ChildProcessError):
        while True:
            for pid in [-1] if os.getpid() == 1 else map(int, _family()):  # for process 1, -1 is its namespace
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.001)


def _prepare(orders: Orders) -> None:
    if orders.devices:  # they are the host's own nodes, whose modes root could change with no capability
        for device in orders.devices:
            _call("mount", None, device.encode(), None, ctypes.c_ulong(_REMOUNT_READ_ONLY), None)
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)())
    _call("prctl", _SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
    _call("prctl", _SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if os.getpid() != 1:
        os.stat("/proc/thread-self/children")  # a kernel built without it would hide every process from `_family`
    with suppress(FileExistsError):  # whatever the command before did to it
        os.mkdir(orders.folder)
    os.chmod(orders.folder, 0o700)


def main(control: int) -> None:
    os.set_inheritable(control, False)
    orders = Orders()
    with open(control, "rb", closefd=False) as lines:
        vars(orders).update(json.loads(lines.readline()))
    _prepare(orders)
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    child = _start(orders, control)
    try:
        code, limit = _wait(orders, child, control, woken)
    finally:
        _end_all(child)
    if not limit and (code == -signal.SIGXFSZ or _over_disk(orders)):
        limit = "disk"
    with suppress(BrokenPipeError):
        os.write(control, json.dumps({"exit_code": code, "limit": limit}).encode() + b"\n")
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""System calls that would lead around the namespaces or the limits, refused by a classic BPF program."""

import errno
import platform
import socket
import struct

from rollbook.infra.sandbox.interface import SandboxError

_MACHINES = ("x86_64", "aarch64")  # the order of each pair below
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_ABSENT = {  # programs take ENOSYS for an old kernel, and do without
    "add_key": (248, 217),  # the session's keyring is the host's
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),  # these hold memory that belongs to no process
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),  # a filter cannot see what these two are asked for
    "clone3": (435, 435),
}
_FALLOCATE = (285, 47)  # it could reserve the whole disk between two looks; the C library writes instead
_CLONE, _UNSHARE, _SOCKET, _PRLIMIT = (56, 220), (272, 97), (41, 198), (302, 261)
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # and netlink; vsock, for one, has no namespace
_NEW_USER, _X32 = 0x10000000, 0x40000000
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `struct seccomp_data`
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000


def program() -> bytes:
    if platform.machine() not in _MACHINES:
        raise SandboxError(f"the sandbox supports {' and '.join(_MACHINES)}, not {platform.machine()}")
    column = _MACHINES.index(platform.machine())
    allow, absent, denied = (_op(_RETURN, it) for it in (_ALLOW, _ERRNO | errno.ENOSYS, _ERRNO | errno.EPERM))
    ops = [_op(_LOAD, _ARCH), _op(_IF_EQUAL, _ARCHITECTURE[column], skip_if_so=1), absent]
    ops += [_op(_LOAD, _NUMBER), *_when(_IF_ANY_BIT, _X32, absent)]
    for numbers in _ABSENT.values():
        ops += _when(_IF_EQUAL, numbers[column], absent)
    ops += _when(_IF_EQUAL, _FALLOCATE[column], _op(_RETURN, _ERRNO | errno.EOPNOTSUPP))
    by_first_argument = {
        _CLONE: [*_when(_IF_ANY_BIT, _NEW_USER, denied), allow],  # in a user namespace one can mount a tmpfs
        _UNSHARE: [*_when(_IF_ANY_BIT, _NEW_USER, denied), allow],
        _PRLIMIT: [*_when(_IF_EQUAL, 0, allow), denied],  # only its own, so not the warden's
        _SOCKET: [*(op for family in _FAMILIES for op in _when(_IF_EQUAL, family, allow)), denied],
    }
    for numbers, body in by_first_argument.items():
        ops += _when(_IF_EQUAL, numbers[column], _op(_LOAD, _FIRST_ARGUMENT), *body)
    return b"".join([*ops, allow])


def _when(test: int, value: int, *body: bytes) -> list[bytes]:
    return [_op(test, value, skip_if_not=len(body)), *body]


def _op(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_so, skip_if_not, value)

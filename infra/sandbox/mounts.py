"""Which of the host's files a sandbox sees, as bubblewrap's arguments."""

# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH114, PTH115, PTH118, PTH120  # for each command, pathlib is slow

import os
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

SCRATCH = ("/tmp", "/dev/shm")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/mime.types", "/etc/protocols")
_NOT_SYSTEM = ("/usr/src", "/usr/etc", "/usr/local/src", "/usr/local/etc")  # images keep projects and settings there
_OF_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")  # a prefix can be a project's folder, or ~/.local
_MOST_LINKS = 40


def user_packages() -> list[str]:
    return [site.getusersitepackages()] if site.ENABLE_USER_SITE else []


def mounts(folder: Path, read_only: Iterable[Path], hidden: Iterable[Path]) -> list[str]:
    """Every file is at its real path, with the symlinks that lead to it, so hiding that path hides it by any name.

    Of a shown and a hidden path, one within the other, the inner one decides. Of two that are equal, the hidden one.
    """
    prefixes = dict.fromkeys((sys.prefix, sys.base_prefix, sys.base_exec_prefix))
    python = [sys.executable, *user_packages(), *(f"{prefix}/{part}" for prefix in prefixes for part in _OF_PYTHON)]
    links: dict[str, str] = {}
    usual = [_follow(path, links) for path in (*_SYSTEM, *_SYSTEM_SETTINGS, *python) if os.path.exists(path)]
    private = (*_NOT_SYSTEM, os.path.expanduser("~"), tempfile.gettempdir())
    visible = dict.fromkeys(map(os.path.realpath, private), False) | dict.fromkeys(usual, True)
    visible |= {_follow(os.path.abspath(path), links): True for path in read_only}
    visible |= dict.fromkeys(map(os.path.realpath, hidden), False)

    def within_shown(path: str) -> bool:
        return next((visible[it] for it in _parents(path) if it in visible), False)

    arguments = ["--proc", "/proc", "--dev", "/dev", *(it for path in SCRATCH for it in ("--tmpfs", path))]
    sealed = ["/proc", "/dev", "/"]
    for path, shown in sorted(visible.items()):
        if shown == within_shown(path):
            continue
        if shown:
            arguments += ["--ro-bind", path, path]
        elif os.path.isdir(path):
            arguments += ["--tmpfs", path]
            sealed.append(path)
        elif os.path.exists(path):
            arguments += ["--ro-bind", os.devnull, path]
    for link, target in links.items():
        if not within_shown(link):
            arguments += ["--symlink", target, link]
    return [*arguments, "--bind", str(folder), str(folder), *(it for path in sealed for it in ("--remount-ro", path))]


def _parents(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))


def _follow(path: str, links: dict[str, str]) -> str:
    """The real path. The symlinks on the way are added to `links`."""
    real, rest, followed = "/", path.split("/"), 0
    while rest:
        step = os.path.normpath(os.path.join(real, rest.pop(0)))
        if followed < _MOST_LINKS and os.path.islink(step):
            links[step] = target = os.readlink(step)
            real, rest, followed = "/" if target.startswith("/") else real, target.split("/") + rest, followed + 1
        else:
            real = step
    return real

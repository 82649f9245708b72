"""Every file, process and server that a command here reaches for is one that its test has set up."""

import asyncio
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rollbook.infra.sandbox import MB, SandboxError, check_sandbox, open_sandbox
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.errors import InputError

PATIENT = 120.0
# A daemon in a session of its own. The lock shows from outside whether it lives, in any namespace.
DAEMON = """
import fcntl, os, time
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
if not os.fork():
    os.setsid()
    if not os.fork():
        open("ready", "w").close()
        time.sleep(200)
    os._exit(0)
while not os.path.exists("ready"):
    time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(params=["bubblewrap", "none"])
def kind(request):
    return request.param


def sandbox(kind="bubblewrap", *, hidden=(), shown=(), gateway=None, **settings):
    config = SandboxConfig(kind=kind, **{"seconds": PATIENT} | settings)
    return open_sandbox(config, hidden=hidden, read_only=shown, gateway=gateway)


def python(code, *arguments):
    return [sys.executable, "-S", "-c", code, *map(str, arguments)]


def is_locked(folder):
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


async def until(condition):
    async with asyncio.timeout(PATIENT):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_command_has_its_input_variables_and_a_folder_that_lasts(kind, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    async with sandbox(kind, variables=("PASSED",)) as box:
        await box.write("deep/in.txt", "é")
        script = 'cat deep/in.txt - > out; echo "$GIVEN $PASSED [$HOST_SECRET] $PWD"; printf "\\377" >&2; exit 3'
        outcome = await box.run(["sh", "-c", script], stdin="x" * MB, env={"GIVEN": "1"})
        assert (outcome.exit_code, outcome.limit, outcome.stderr) == (3, None, "\ufffd")
        assert outcome.stdout == f"1 yes [] {box.folder}\n"
        assert await box.read("out") == "é".encode() + b"x" * MB
        assert (await box.run(["test", "-f", "out"], stdin="unread" * MB)).exit_code == 0
        assert (await box.run(["sh", "-c", "kill -TERM $$"])).exit_code == -15
        missing = await box.run(["no-such-program"])
        assert (missing.exit_code, missing.stderr) == (127, "no-such-program: No such file or directory\n")


async def test_the_folder_goes_whatever_was_done_to_it(kind, temporary, tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").write_text("x")
    code = """
import os, sys
os.symlink(sys.argv[1], "link")
top = os.getcwd()
for _ in range(1100):
    os.mkdir("nested"); os.chdir("nested")
os.chmod(".", 0); os.chmod(top + "/nested", 0); os.chmod(top, 0)
"""
    async with sandbox(kind) as box:
        assert not (await box.run(python(code, kept))).stderr
    assert (list(temporary.iterdir()), (kept / "file").read_text()) == ([], "x")


async def test_reading_and_writing_stay_in_the_folder(tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    async with sandbox(output_mb=1) as box:
        script = f"ln -s {secret} file; ln -s {tmp_path} folder; mkfifo pipe; truncate -s 100M large; mkdir plain"
        assert (await box.run(["sh", "-ec", script])).exit_code == 0
        ways_out = ["folder/secret", str(secret), "../../../secret", "pipe/x", "plain", "", "a\0"]
        for name in [*ways_out, "file", "pipe", "large", "absent"]:
            with pytest.raises(OSError):
                await box.read(name)
        for name in ways_out:
            with pytest.raises(OSError):
                await box.write(name, b"changed")
        for name in ("file", "pipe"):
            await box.write(name, b"new")
            assert await box.read(name) == b"new"
    assert secret.read_text() == "host"


@pytest.mark.parametrize(
    ("limit", "settings", "code"),
    [
        ("seconds", {"seconds": 0.2}, "import signal; signal.signal(15, signal.SIG_IGN)"),
        ("output", {"output_mb": 1}, "for _ in range(50): print('x' * 2**20)"),
        ("memory", {"memory_mb": 40}, "held = b'x' * (60 << 20)"),
        ("memory", {"memory_mb": 60}, "os.fork(); os.fork(); held = b'x' * (20 << 20)"),
        ("memory", {"memory_mb": 40}, "import mmap; m = mmap.mmap(-1, 60 << 20); m[::4096] = bytes(15360)"),
        ("processes", {"processes": 8}, "os.fork(); os.fork(); os.fork(); os.fork()"),
        ("processes", {"processes": 8}, "for _ in range(16): _thread.start_new_thread(time.sleep, (200,))"),
        ("disk", {"disk_mb": 1}, "os.execvp('dd', ['dd', 'if=/dev/zero', 'of=one', 'bs=1M', 'count=3'])"),
        ("disk", {"disk_mb": 1}, "for n in range(3): open(str(n), 'w').write('x' * 2**19)\nos._exit(0)"),
        ("disk", {"disk_mb": 1}, "for n in range(300): open(str(n), 'w')\nos._exit(0)"),
        ("disk", {"disk_mb": 1}, "for n in range(3): os.write(os.open('f', 0o101), bytes(2**19)); os.remove('f')"),
    ],
)
async def test_a_limit_ends_the_command_and_is_named(kind, limit, settings, code):
    async with sandbox(kind, **settings) as box:
        outcome = await box.run(python(f"import _thread, os, time\n{code}\ntime.sleep(200)"))
    assert outcome.limit == limit, outcome.stderr
    assert outcome.exit_code != 0
    assert len(outcome.stdout) <= MB


async def test_pages_that_forks_share_count_once(kind):
    code = "import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.3)"
    async with sandbox(kind, memory_mb=100) as box:
        assert (await box.run(python(code))).limit is None


@pytest.mark.parametrize("scratch", ["/tmp", "/dev/shm"])
async def test_files_in_memory_count_as_memory(scratch):
    async with sandbox(memory_mb=30) as box:
        assert (await box.run(["sh", "-c", f"head -c 40M /dev/zero > {scratch}/f; sleep 200"])).limit == "memory"
        assert (await box.run(["test", "-e", f"{scratch}/f"])).exit_code == 1


@pytest.mark.parametrize("ending", ["return", "limit", "cancellation", "closing"])
async def test_no_process_outlives_its_command(kind, ending):
    rest = {"return": "", "limit": "print('x' * (2 << 20))"}.get(ending, "time.sleep(200)")
    async with sandbox(kind, output_mb=1) as box:
        running = asyncio.create_task(box.run(python(DAEMON + rest)))
        await until((box.folder / "ready").exists)
        lock = (box.folder / "lock").open()
        if ending == "cancellation":
            assert is_locked(box.folder)
            running.cancel()
        if ending != "closing":
            await asyncio.wait([running])
            assert not is_locked(box.folder)
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    await asyncio.wait([running])
    assert running.cancelled() == (ending == "cancellation")


async def test_a_cancellation_at_any_moment_leaves_nothing(kind, temporary):
    async def use():
        async with sandbox(kind) as box:
            await box.run(["sleep", "200"])

    await check_sandbox(SandboxConfig(kind=kind))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    for pause in (0, 0.0005, 0.002, 0.005, 0.02):
        task = asyncio.create_task(use())
        for _ in range(2):
            await asyncio.sleep(pause)
            task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), list(temporary.iterdir())) == (True, [])
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


async def test_a_killed_caller_leaves_no_process_and_its_folder_is_swept(kind, temporary):
    code = f"""
import asyncio
from rollbook.infra.sandbox import open_sandbox
from rollbook.schemas.config.sandbox import SandboxConfig
async def main():
    async with open_sandbox(SandboxConfig(kind={kind!r}, seconds=300)) as box:
        await box.run({python(DAEMON + "time.sleep(200)")!r})
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(temporary)}) as caller:
        try:
            await until(lambda: list(temporary.glob("*/*/ready")))
            [folder] = temporary.glob("*/*")
            await check_sandbox(SandboxConfig(kind=kind))
            assert is_locked(folder)
        finally:
            caller.kill()
    await until(lambda: not is_locked(folder))
    await check_sandbox(SandboxConfig(kind=kind))
    assert list(temporary.iterdir()) == []


async def test_only_what_is_shown_can_be_read_and_none_of_it_changed(tmp_path, monkeypatch):
    names = [
        "beside",
        "project/code",
        "project/key",
        "project/run/journal",
        "project/run/tool/code",
        "project/home/key",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name + " ")
    (link := tmp_path / "link").symlink_to("project")
    monkeypatch.setenv("HOME", str(tmp_path / "project/home"))
    hidden = [link / "run", link / "key", link / "absent"]
    async with sandbox(shown=[link], read_only=(str(link / "run/tool"),), hidden=hidden) as box:
        by_both_names = [tmp_path / name for name in names] + [link / name.partition("/")[2] for name in names[1:]]
        assert (await box.run(["cat", *by_both_names])).stdout == "project/code project/run/tool/code " * 2
        for name in ("code", "new", "run/new"):
            assert "Read-only" in (await box.run(["touch", link / name])).stderr


async def test_one_sandbox_cannot_see_another(tmp_path):
    async with sandbox() as other, sandbox(shown=[tmp_path]) as box:
        await other.write("answer", "42")
        await box.write("answer", "7")
        assert (await box.run(["cat", other.folder / "answer", "answer"])).stdout == "7"


async def test_this_python_is_inside_with_its_packages_and_no_privilege():
    code = """
import multiprocessing, os, subprocess, sys, msgspec
with multiprocessing.Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
assert sys.prefix == sys.argv[1]
for path in ("/", "/usr", "/etc", "/dev", "/proc", os.__file__, msgspec.__file__):
    assert os.statvfs(path).f_flag & os.ST_RDONLY, path
assert os.getuid() or os.statvfs("/dev/null").f_flag & os.ST_RDONLY
assert "CapPrm:\\t0000000000000000" in open("/proc/self/status").read()
assert subprocess.run(["unshare", "--user", "true"]).returncode
assert sorted(int(name) for name in os.listdir("/proc") if name.isdigit()) == [1, os.getpid()]
assert not os.access("/proc/1/fd/0", os.F_OK)
os.posix_fallocate(os.open("file", os.O_CREAT | os.O_RDWR), 0, 8192)
print(*os.listdir("/etc"))
"""
    async with sandbox() as box:
        outcome = await box.run(["python", "-c", code, sys.prefix])
    assert outcome.exit_code == 0, outcome.stderr
    harmless = {"alternatives", "ld.so.cache", "os-release", "mime.types", "protocols", "passwd", "group", "hosts"}
    assert set(outcome.stdout.split()) <= harmless


async def test_the_gateway_is_all_of_the_network(tmp_path):
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        await writer.drain()
        writer.close()

    code = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def ask(size):
    with socket.create_connection(("localhost", 8000)) as line:
        line.sendall(b"a" * size)
        line.shutdown(socket.SHUT_WR)
        return line.makefile("rb").read() == b"A" * size
assert all(ThreadPoolExecutor(8).map(ask, [3_000_000, *range(100)]))
assert [name for _, name in socket.if_nameindex()] == ["lo"]
assert socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1])))
for address in (sys.argv[2], "\\0" + sys.argv[3]):
    assert socket.socket(socket.AF_UNIX).connect_ex(address)
"""
    path, abstract = tmp_path / "g", f"rollbook-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as on_host, socket.socket(socket.AF_UNIX) as nameless:
        nameless.bind("\0" + abstract)
        nameless.listen()
        async with await asyncio.start_unix_server(shout, path), sandbox(gateway=(8000, path)) as box:
            outcome = await box.run(python(code, on_host.getsockname()[1], path, abstract))
    assert outcome.exit_code == 0, outcome.stderr


async def test_a_sandbox_that_cannot_be_made_is_refused_and_never_done_without(tmp_path, monkeypatch):
    touch = [shutil.which("touch"), tmp_path / "ran"]
    monkeypatch.setenv("PATH", str(tmp_path))
    for cause in ("install bubblewrap", "No permissions to make a namespace; allow user namespaces"):
        with pytest.raises(InputError, match=rf'{cause}.*sandbox\.kind = "none"'):
            await check_sandbox(SandboxConfig())
        with pytest.raises(SandboxError):
            async with sandbox() as box:
                await box.run(touch)
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to make a namespace.' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    assert not (tmp_path / "ran").exists()
    await check_sandbox(SandboxConfig(kind="none"))


@pytest.mark.parametrize(("path", "cause"), [("/no/such/folder", "there is no"), ("/", "cannot hold all of /")])
async def test_a_path_that_cannot_be_shown_names_its_key(path, cause):
    with pytest.raises(InputError, match=rf"sandbox\.read_only.*{cause}"):
        await check_sandbox(SandboxConfig(read_only=(path,)))

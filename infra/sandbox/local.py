"""Sandboxes on this host."""

import asyncio
import os
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import asdict

from rollbook.infra.sandbox import walls
from rollbook.infra.sandbox.calls import Call, loader_variables
from rollbook.infra.sandbox.folders import Folder, sweep
from rollbook.infra.sandbox.interface import MB, Limits, Outcome, Sandbox, SandboxError, Tunnel
from rollbook.infra.sandbox.mounts import user_packages
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.errors import InputError

T = TypeVar("T")
_CHECK_SECONDS = 60.0
_CURE = "allow user namespaces and mounts (docs/sandbox.md says how, for Docker and Ubuntu)"
_UNSAFE = 'or set sandbox.kind = "none" to run model-written code on the host, unprotected'
_MOUNTED_ANEW = ("/", "/dev", "/proc", "/tmp")


class _Local:
    """Implements `Sandbox`."""

    def __init__(
        self, config: SandboxConfig, files: Folder, read_only: list[Path], hidden: list[Path], gateway: Tunnel | None
    ) -> None:
        self._config, self._files = config, files
        self._read_only, self._hidden, self._gateway = read_only, hidden, gateway
        self._running: dict[Call, asyncio.Future[Outcome]] = {}
        self.folder = files.path
        sizes = (config.memory_mb * MB, config.output_mb * MB, config.disk_mb * MB)
        self.limits = Limits(config.seconds, *sizes, config.processes)

    async def run(
        self, command: Sequence[str], *, stdin: str = "", env: Mapping[str, str] = {}, seconds: float | None = None
    ) -> Outcome:
        orders = asdict(self.limits) | {"command": list(map(os.fspath, command)), "folder": str(self.folder)}
        orders |= {"env": self._variables() | dict(env), "seconds": self.limits.seconds if seconds is None else seconds}
        call = Call(self.limits.output)
        self._running[call] = task = asyncio.ensure_future(self._run(call, orders, stdin.encode(errors="replace")))
        try:
            return await _to_the_end(task, call.stop)
        finally:
            del self._running[call]

    async def read(self, name: str) -> bytes:
        return await asyncio.to_thread(self._files.read, name, self.limits.output)

    async def write(self, name: str, data: bytes | str) -> None:
        encoded = data.encode(errors="replace") if isinstance(data, str) else data
        await _to_the_end(asyncio.to_thread(self._files.write, name, encoded))

    async def stop(self) -> None:
        for call in self._running:
            call.stop()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _run(self, call: Call, orders: dict[str, Any], stdin: bytes) -> Outcome:
        try:
            with ExitStack() as stack:
                launch = await asyncio.to_thread(self._launch, stack)
                return await call.run(launch.warden, launch.keep, orders | launch.orders, stdin)
        except OSError as error:
            raise SandboxError(f"the sandbox could not start: {error}") from None

    def _launch(self, stack: ExitStack) -> walls.Launch:
        if self._config.kind == "none":
            return walls.no_walls()
        return walls.bubblewrap(self.folder, self._read_only, self._hidden, self._gateway, stack)

    def _variables(self) -> dict[str, str]:
        path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
        usual = {"PATH": path, "HOME": str(self.folder), "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}
        usual |= {"PYTHONUNBUFFERED": "1"}  # or what was printed before a limit is lost
        usual |= loader_variables() | ({"PYTHONPATH": ":".join(user_packages())} if user_packages() else {})
        return usual | {name: os.environ[name] for name in self._config.variables if name in os.environ}


@asynccontextmanager
async def open_sandbox(
    config: SandboxConfig,
    *,
    hidden: Iterable[str | Path] = (),
    read_only: Iterable[str | Path] = (),
    gateway: Tunnel | None = None,
) -> AsyncIterator[Sandbox]:
    """A sandbox with a fresh folder. `hidden` paths stay out of sight even within one that is shown."""
    shown = [Path(path).expanduser() for path in (*config.read_only, *read_only)]
    making = asyncio.ensure_future(asyncio.to_thread(_new_folder))
    sandbox = None

    async def close() -> None:
        if sandbox:
            await sandbox.stop()
        await asyncio.to_thread((await making).remove)

    try:
        sandbox = _Local(config, await _to_the_end(making), shown, list(map(Path, hidden)), gateway)
        yield sandbox
    finally:
        await _to_the_end(close())


async def check_sandbox(config: SandboxConfig) -> None:
    """Raises `InputError` unless Python runs in such a sandbox. Also removes the folders of killed processes."""
    if sys.platform != "linux":
        raise InputError("model-written code can be run only on Linux; use a virtual machine or a container")
    for name in config.read_only:
        if not (path := Path(name).expanduser().resolve()).exists():
            raise InputError(f"config key sandbox.read_only: there is no {name}")
        if str(path) in _MOUNTED_ANEW:
            raise InputError(f"config key sandbox.read_only cannot hold all of {path}; name what is needed within it")
    if config.kind == "bubblewrap" and not shutil.which("bwrap"):
        raise InputError(f"model-written code needs a sandbox: install bubblewrap (apt install bubblewrap), {_UNSAFE}")
    await asyncio.to_thread(sweep)
    try:
        async with open_sandbox(config) as sandbox:
            outcome = await sandbox.run([sys.executable, "-c", ""], seconds=_CHECK_SECONDS)
    except SandboxError as error:
        if config.kind == "none":
            raise InputError(str(error)) from None
        raise InputError(f"{str(error).rstrip('.')}; {_CURE}, {_UNSAFE}") from None
    if outcome.exit_code:
        cause = (
            f"it is stopped at {sandbox.limits.describe(outcome.limit)}" if outcome.limit else outcome.stderr.strip()
        )
        raise InputError(f"Python does not start in the sandbox: {cause.splitlines()[-1] if cause else 'it crashed'}")


def _new_folder() -> Folder:
    try:
        return Folder()
    except OSError as error:
        raise SandboxError(f"the sandbox's folder could not be made: {error}") from None


async def _to_the_end(work: Awaitable[T], hurry: Callable[[], None] = lambda: None) -> T:
    """A cancellation calls `hurry`, and is raised once the work has ended."""
    task, cancelled = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            hurry()
    if cancelled:
        task.cancelled() or task.exception()
        raise cancelled
    return task.result()

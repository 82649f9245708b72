"""An agent that is a process: it gets a folder, a task and the gateway's address, and is otherwise left alone."""

import asyncio
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

import msgspec

from rollbook.consumers.agents.driving import Course, StageError, Task
from rollbook.consumers.agents.episode import Episode
from rollbook.consumers.agents.gateway import Gateway
from rollbook.infra.sandbox import MB, Outcome, Sandbox
from rollbook.schemas.config.agent import AgentConfig
from rollbook.schemas.errors import InputError, redacted

_CALLER = Path(__file__).with_name("caller.py")
_RESULT = ".result.json"
_MOST_BYTES, _MOST_FILES = 64 * MB, 1000  # given to an agent
_MOST_COLLECTED = 4 * MB
_OUTPUT_CHARACTERS = 4000
_GRACE_SECONDS = 5.0  # the episode's own deadline comes first


class Command:
    """Implements `Driver`."""

    def __init__(
        self, config: AgentConfig, gateway: Gateway, open_sandbox: Callable[[], AbstractAsyncContextManager[Sandbox]]
    ) -> None:
        self._config, self._gateway, self._open_sandbox = config, gateway, open_sandbox
        self._files = dict(_given_files(config))
        self._command = ["sh", "-c", config.command or ""]
        if config.function:
            place, _, name = config.function.rpartition(":")
            if place.endswith(".py"):
                place = _inside(Path(config.folder or "."), place).as_posix()
            self._command = [sys.executable, "-c", _CALLER.read_text(encoding="utf-8"), place, name, _RESULT]

    async def check(self) -> None:
        """A function must at least load where it is to run."""
        if self._config.function:
            async with self._open_sandbox() as sandbox:
                await self._furnish(sandbox)
                outcome = await sandbox.run(self._command[:-1], seconds=self._config.seconds)
            if outcome.exit_code:
                raise InputError(
                    f"config key agent.function: {self._config.function} cannot be loaded in its sandbox, where it has "
                    f"only installed packages and agent.files: it {_ending(sandbox, outcome)}"
                )

    async def drive(self, task: Task, episode: Episode, course: Course) -> None:
        async with AsyncExitStack() as stack:
            with course.stage("setup"):
                sandbox = await stack.enter_async_context(self._open_sandbox())
                await self._furnish(sandbox)
                row = {name: task.metadata.get(name) for name in self._config.columns}  # the rest may hold the answer
                text = task.messages[-1]["content"]
                given = {"prompt": text, "messages": task.messages, "tools": task.tools, "metadata": row}
                await sandbox.write("task.json", msgspec.json.encode(given))
            with course.stage("agent"), self._gateway.admit(episode) as key:
                url = self._gateway.url
                variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
                variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
                seconds = self._config.seconds + _GRACE_SECONDS
                outcome = await sandbox.run(self._command, stdin=text, env=variables, seconds=seconds)
                course.output = redacted(outcome.stdout + outcome.stderr).replace(key, "***")[-_OUTPUT_CHARACTERS:]
                if self._config.function and not outcome.exit_code:
                    course.response = msgspec.json.decode(await sandbox.read(_RESULT), type=str | None)
                if episode.limit:
                    raise episode.limit  # an agent may well crash on the refusal
                if outcome.exit_code:
                    raise StageError(f"it {_ending(sandbox, outcome)}")
            if self._config.collect:
                with course.stage("collect"):
                    course.files = await self._collect(sandbox)

    async def _furnish(self, sandbox: Sandbox) -> None:
        for name, (data, mode) in self._files.items():
            await sandbox.write(name, data)
            (sandbox.folder / name).chmod(mode)

    async def _collect(self, sandbox: Sandbox) -> dict[str, str]:
        def names() -> list[str]:
            found = {path for pattern in self._config.collect for path in sandbox.folder.glob(pattern)}
            plain = (path for path in found if path.is_file() and path == path.resolve())
            return sorted(path.relative_to(sandbox.folder).as_posix() for path in plain)

        files, size = dict[str, str](), 0
        for name in await asyncio.to_thread(names):
            data = await sandbox.read(name)
            if (size := size + len(data)) > _MOST_COLLECTED or len(files) == _MOST_FILES:
                raise StageError(f"agent.collect matches more than {_MOST_COLLECTED // MB} MiB or {_MOST_FILES} files")
            files[name.encode(errors="replace").decode()] = data.decode(errors="replace")
        return files


def _ending(sandbox: Sandbox, outcome: Outcome) -> str:
    if outcome.limit:
        return f"passed {sandbox.limits.describe(outcome.limit)}"
    return f"ended with exit code {outcome.exit_code}: {outcome.last_words[:300]}".removesuffix(": ")


def _given_files(config: AgentConfig) -> Iterator[tuple[str, tuple[bytes, int]]]:
    """The agent's own files, with their modes. Its folder is not shown whole: it may hold labels, runs and secrets."""
    folder = Path(config.folder or ".")
    paths = []
    for pattern in config.files:
        found = [path for it in folder.glob(str(_inside(folder, pattern))) for path in (it, *it.rglob("*"))]
        if not (found := [path for path in found if path.is_file()]):
            raise InputError(f"config key agent.files: {folder} has no file {pattern}")
        paths += found
    paths += (folder / name for name in _named_files(config, folder))
    if len(paths) > _MOST_FILES or sum(path.stat().st_size for path in paths) > _MOST_BYTES:
        cure = "show larger ones with sandbox.read_only"
        raise InputError(f"an agent may be given {_MOST_FILES} files and {_MOST_BYTES // MB} MiB; {cure}")
    for path in paths:
        yield path.relative_to(folder).as_posix(), (path.read_bytes(), path.stat().st_mode & 0o755 | 0o600)


def _named_files(config: AgentConfig, folder: Path) -> list[Path]:
    if config.function:
        place, colon, _ = config.function.rpartition(":")
        if not colon:
            raise InputError("config key agent.function must be FILE.py:FUNCTION or MODULE:FUNCTION")
        name = _inside(folder, place) if place.endswith(".py") else Path(f"{place.replace('.', '/')}.py")
        if place.endswith(".py") and not (folder / name).is_file():
            raise InputError(f"config key agent.function: there is no file {folder / name}")
        words = [name]
    else:
        try:
            words = [Path(word) for word in shlex.split(config.command or "") if len(word) < 256]
        except ValueError as error:
            raise InputError(f"config key agent.command is not a whole command line: {error}") from None
    return [it for it in words if not it.is_absolute() and ".." not in it.parts and (folder / it).is_file()]


def _inside(folder: Path, name: str) -> Path:
    path = folder / name
    if ".." in path.parts[len(folder.parts) :] or not path.is_relative_to(folder):
        raise InputError(f"an agent's file {name} must lie within {folder}; set agent.folder")
    return path.relative_to(folder)

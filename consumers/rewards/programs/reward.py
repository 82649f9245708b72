"""1 if a response's code passes all of its row's tests in a sandbox, and else 0. A broken sandbox gives neither."""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rollbook.consumers.rewards.messages import Outcome
from rollbook.consumers.rewards.programs.rows import MODULE, Case, Row, Script, code_of, row_of, tests_of
from rollbook.consumers.rewards.waiting import Watch, together
from rollbook.infra import sandbox
from rollbook.infra.sandbox import Sandbox, SandboxError, check_sandbox, open_sandbox
from rollbook.schemas.config.sandbox import SandboxConfig
from rollbook.schemas.config.values import Count, Seconds, Section
from rollbook.schemas.episodes import summary_of
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.samples import Group, Sample

_PYTHON = (sys.executable, "-s")  # the folder is also the home, from which Python would load an agent's files at start
_CHECKER = Path(__file__).with_name("checker.py").read_text()
_MAX_REASON = 400


class _Options(Section, frozen=True):
    seconds: Seconds | None = None
    concurrency: Count | None = None


class UnitTests:
    def __init__(self, config: SandboxConfig, hidden: Sequence[str | Path], options: _Options) -> None:
        config = msgspec.structs.replace(config, seconds=options.seconds or config.seconds)
        self._open = partial(open_sandbox, config, hidden=hidden)
        # With more programs than cores, a right one could run out of time.
        self._places = asyncio.Semaphore(options.concurrency or len(os.sched_getaffinity(0)))

    async def run(self, group: Group, watch: Watch) -> list[Outcome]:
        try:
            row, tests = await asyncio.to_thread(_read, group)
        except InputError as error:
            return [Outcome(error=str(error))] * len(group.samples)
        return await together(self._score(sample, row, tests, watch) for sample in group.samples)

    async def _score(self, sample: Sample, row: Row, tests: Script | list[Case], watch: Watch) -> Outcome:
        row = msgspec.structs.replace(row, files=(row.files or {}) | summary_of(sample.episode).files)
        code = code_of(sample.text, row)
        if isinstance(tests, Script) and tests.prelude and code.lstrip("\r\n").startswith((" ", "\t")):
            code = f"{tests.prelude}\n{code}"  # it is the body of the prompt's last function
        try:
            async with self._places, self._open() as box:
                for name, text in ((row.files or {}) | {f"{MODULE}.py": code}).items():
                    if text is not None:
                        await box.write(name, text)
                why = await (_by_script(box, tests) if isinstance(tests, Script) else _by_cases(box, tests, watch))
        except (SandboxError, OSError) as error:
            return Outcome(error=f"could not run the tests: {describe(error)}")
        watch(None)
        return Outcome(0.0, {"failed": why[:_MAX_REASON]}) if why else Outcome(1.0)


def _read(group: Group) -> tuple[Row, Script | list[Case]]:
    label, prompt, metadata = map(msgspec.json.decode, (group.label, group.prompt, group.metadata))
    row = row_of(metadata)
    if any(sample.episode for sample in group.samples):  # what the tests import may be for an agent to write
        row.files = row.files or {}
    return row, tests_of(label, prompt, row)


async def _by_script(box: Sandbox, script: Script) -> str | None:
    """Why it failed, if it did. An exit code proves nothing, since the solution can choose it."""
    word = secrets.token_hex(16)
    job = json.dumps(script._asdict() | {"word": word, "module": MODULE})
    outcome = await box.run([*_PYTHON, "-P", "-c", _CHECKER, str(box.folder)], stdin=job)
    if outcome.exit_code:
        return _why(box, outcome)
    return None if word in outcome.stdout else "it exited before the tests had ended"


async def _by_cases(box: Sandbox, cases: list[Case], watch: Watch) -> str | None:
    for number, case in enumerate(cases, 1):
        outcome = await box.run([*_PYTHON, f"{MODULE}.py"], stdin=case.input, env={"PYTHONUNBUFFERED": ""})
        if outcome.exit_code:
            return f"case {number}: {_why(box, outcome)}"
        if _lines(outcome.stdout) != _lines(case.output):
            return f"case {number}: it printed {outcome.stdout[:80]!r}, not {case.output[:80]!r}"
        watch(None)
    return None


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _why(box: Sandbox, outcome: sandbox.Outcome) -> str:
    if outcome.limit:
        return f"it was stopped at {box.limits.describe(outcome.limit)}"
    return outcome.last_words or f"it ended with exit code {outcome.exit_code}"


async def unit_tests(config: SandboxConfig, hidden: Sequence[str | Path], options: dict[str, Any]) -> UnitTests:
    """Raises `InputError` where no sandbox can be made."""
    try:
        parsed = msgspec.convert(options, _Options)
    except msgspec.ValidationError as error:
        raise InputError(f"config key reward.parts: unit_tests takes seconds and concurrency: {error}") from None
    await check_sandbox(config)
    return UnitTests(config, hidden, parsed)

"""Finishes a group's samples on an engine, and tells a failing task from a failing engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing

from rollbook.consumers.engines.engine import Draw, Engine, Request
from rollbook.consumers.rollout.drafts import Draft
from rollbook.schemas.config.rollout import RolloutConfig
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.records import Lease


class TaskError(Exception):
    """The task failed on a working engine. That spends one of its attempts."""


class OutageError(Exception):
    """The engine fails on anything, which is no fault of the task."""


class Generator:
    def __init__(
        self, engine: Engine, config: RolloutConfig, stop_tokens: list[int], on_error: Callable[[str], None]
    ) -> None:
        self._engine, self._config, self._stop_tokens, self._on_error = engine, config, stop_tokens, on_error

    async def finish(self, lease: Lease, prompt: list[int], drafts: Sequence[Draft], alive: Callable[[], None]) -> None:
        """Generate until every draft is finished, asking again only for those that are not."""
        config, version = self._config, lease.version
        sampling = lease.prompt.sampling or config
        failures: Counter[int] = Counter()  # in a row, with no token in between
        while unfinished := {draft.index: draft for draft in drafts if not draft.finish_reason}:
            draws = [draft.draw() for draft in unfinished.values()]
            request = Request(
                prompt, draws, sampling.temperature, sampling.top_p, self._stop_tokens, version, lease.claim.task
            )
            errors = await self._attempt(request, unfinished, alive)
            for draw in draws:
                if len(unfinished[draw.index].tokens) > len(draw.tokens):
                    failures[draw.index] = 0
            failures.update(errors.keys())
            if errors:
                worst = max(errors, key=lambda index: failures[index])
                self._on_error(errors[worst])
                if failures[worst] >= min(2, config.retries + 1) and (error := await self.probe(version)):
                    raise OutageError(error)
                if failures[worst] > config.retries:
                    raise TaskError(f"sample {worst} failed {failures[worst]} times in a row: {errors[worst]}")

    async def probe(self, version: int) -> str | None:
        """Why the engine cannot make even one token, if it cannot."""
        request = Request([0], [Draw(0, 0, [], 1)], min_version=version)
        return (await self._attempt(request, {0: Draft(0, 0, 1, 1)}, lambda: None)).get(0)

    async def _attempt(self, request: Request, drafts: dict[int, Draft], alive: Callable[[], None]) -> dict[int, str]:
        """Send one request. Returns why each sample that is still unfinished is so."""
        errors: dict[int, str] = {}
        cause = "the engine ended the request early"
        seconds, clock = self._config.timeout_seconds, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(seconds) as silence, aclosing(self._engine.generate(request)) as stream:
                async for pieces in stream:
                    silence.reschedule(clock() + seconds)
                    alive()
                    for piece in pieces:
                        draft = drafts[piece.index]
                        if not draft.finish_reason and piece.index not in errors and (error := draft.take(piece)):
                            errors[piece.index] = error
                    if any(draft.cut_short for draft in drafts.values()):
                        break
        except TimeoutError:
            cause = f"the engine was silent for {seconds:g} s"
        except UnavailableError as error:
            cause = str(error)
        except InputError as error:
            raise TaskError(f"the engine refused it: {error}") from None
        return {index: errors.get(index, cause) for index, draft in drafts.items() if not draft.finish_reason}

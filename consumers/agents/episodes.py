"""A task whose samples are episodes. One that fails is kept with its error, and the others go on."""

import asyncio
import logging
from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from rollbook.consumers.agents.driving import Course, Driver, StageError, Task
from rollbook.consumers.agents.episode import Episode, Setting
from rollbook.consumers.agents.transcript import EMPTY, Transcript
from rollbook.consumers.agents.turns import branches, sample_of
from rollbook.consumers.rewards import outcomes
from rollbook.consumers.rewards.waiting import together
from rollbook.consumers.rollout.drafts import seed_of
from rollbook.consumers.rollout.generation import OutageError
from rollbook.consumers.rollout.work import Assignment, Part
from rollbook.infra.tasks import give_up, race
from rollbook.schemas.config.agent import AgentConfig
from rollbook.schemas.episodes import Summary
from rollbook.schemas.errors import describe, redacted
from rollbook.schemas.samples import Group, Sample

_MOST_RESTARTS = 4  # in whole episodes' worth of turns; beyond that the episode may be what kills its workers
_PULSE_SECONDS = 1.0
logger = logging.getLogger(__name__)


class Episodes:
    """Implements `Work`. `places` bounds the episodes that run at once, across groups."""

    def __init__(
        self, config: AgentConfig, setting: Setting, driver: Driver, places: asyncio.Semaphore, assignment: Assignment
    ) -> None:
        self._config, self._setting, self._driver, self._places = config, setting, driver, places
        self._assignment, self._parts = assignment, len(assignment.saved)
        entries: list[list[Sample]] = [[] for _ in range(assignment.sampling.samples)]
        for entry in (entry for part in assignment.saved for entry in part.samples):
            entries[entry.rollout or 0].append(entry)
        self._transcripts = list(map(Transcript, entries))
        self._prompt = assignment.group([]).prompt_tokens

    async def finish(self) -> Group:
        rolling = asyncio.ensure_future(together(map(self._roll_out, range(len(self._transcripts)))))
        await race(rolling, _pulse(self._assignment.alive))
        await self._assignment.save().wait()  # or the part might come after the group, and be left behind
        return self._assignment.group(_numbered(rolling.result()))

    def take_unsaved(self) -> Part | None:
        if not (entries := _numbered([transcript.take_unsaved() for transcript in self._transcripts])):
            return None
        self._parts += 1
        return Part(self._parts - 1, Group(self._assignment.lease.claim.task, self._prompt[:1], entries))

    async def _roll_out(self, index: int) -> list[Sample]:
        transcript, assignment = self._transcripts[index], self._assignment
        if transcript.samples:
            return transcript.samples
        task, course = Task.of(assignment.lease, index), Course()
        episode = Episode(self._setting, assignment, seed_of(assignment.seed, task.id, index), transcript)
        if len(transcript.unclaimed) > _MOST_RESTARTS * self._config.max_turns:
            error: str | None = "it was begun again too often"
        else:
            async with self._places:
                error = await self._drive(task, episode, course)
        summary = _summary(episode, course, len(transcript.unclaimed), error)
        samples = self._samples(episode, course, summary)
        if not summary.error:  # a failed one is tried again by whoever holds the task next
            transcript.end(samples)
            assignment.save()
        return samples

    async def _drive(self, task: Task, episode: Episode, course: Course) -> str | None:
        """Why the episode failed, if it did. Only an outage of the engine is raised."""
        driving, seconds = asyncio.ensure_future(self._driver.drive(task, episode, course)), self._config.seconds
        try:
            done, _ = await asyncio.wait(
                [driving, episode.halted], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            await give_up(driving, self._config.tool_seconds)
        if not done:
            return f"it took more than {seconds:g} s (agent.seconds)"
        error: BaseException | None
        if episode.halted in done:
            if isinstance(error := episode.halted.exception(), OutageError):
                raise error
            error = StageError(f"a turn failed: {error}")
        elif driving.cancelled():
            error = StageError("something that it waited for was cancelled")
        elif not (error := driving.exception()):
            return None
        logger.warning("task %s, episode %d: %s", task.id, task.index, describe(error), exc_info=error.__cause__)
        course.stages = [replace(it, status="failed") if it.status == "timeout" else it for it in course.stages]
        return describe(error) if isinstance(error, StageError) else f"its cleaning up raised {describe(error)}"

    def _samples(self, episode: Episode, course: Course, summary: Summary) -> list[Sample]:
        samples = [sample_of(*branch) for branch in branches(episode.turns, course.chosen)] or [EMPTY]
        if episode.turns:
            text = samples[-1].text if course.response is None else course.response
            ending = "length" if episode.limit else samples[-1].finish_reason
            samples[-1] = replace(samples[-1], text=text, finish_reason=ending)
        brief = replace(summary, output="", files={}, state={})
        return [
            replace(
                sample,
                own_prompt=None if np.array_equal(sample.own_prompt, self._prompt) else sample.own_prompt,  # type: ignore[arg-type]
                episode=msgspec.json.encode(summary if sample is samples[-1] else brief).decode(),
            )
            for sample in samples
        ]


def _summary(episode: Episode, course: Course, unused: int, error: str | None) -> Summary:
    own = outcomes.of_reward(episode.reward, None) if episode.reward is not None else None
    if not error and not episode.turns:
        error = next((it.error for it in course.stages if it.error), "it never asked the model")
    if not error and own and own.error:
        error = f"its own reward {own.error}"
    try:
        state = msgspec.json.decode(msgspec.json.encode(episode.state), type=dict)
    except (TypeError, ValueError, RecursionError, OverflowError) as cause:
        state, error = {}, error or f"its state cannot be stored as JSON: {describe(cause)}"
    last = (course.chosen or episode.turns)[-1:]
    return Summary(
        turns=len(episode.turns),
        prompt_messages=len(last[0].path()[0].messages) - 1 if last else 0,
        stages=course.stages,
        restarts=[f"it could not be restored, and went another way: {unused} saved turns were not used"] * bool(unused),
        error=error and redacted(f"the episode failed: {error}"),
        reward=own.value if own else None,
        output=course.output,
        files=course.files,
        state=state,
    )


def _numbered(rollouts: list[list[Sample]]) -> list[Sample]:
    pairs = ((rollout, sample) for rollout, samples in enumerate(rollouts) for sample in samples)
    return [replace(sample, index=index, rollout=rollout) for index, (rollout, sample) in enumerate(pairs)]


async def _pulse(alive: Callable[[], None]) -> None:
    """Each episode has a deadline of its own, so neither a slow tool nor the wait for a place is a stall."""
    while True:
        await asyncio.sleep(_PULSE_SECONDS)
        alive()

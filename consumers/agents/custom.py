"""A user's own rollout function."""

import inspect

from rollbook.consumers.agents.driving import Course, StageError, Task, load
from rollbook.consumers.agents.episode import Answer, Episode
from rollbook.schemas.errors import InputError


class Custom:
    """Implements `Driver`."""

    def __init__(self, name: str, folder: str | None) -> None:
        self._function = load("agent.rollout", name, folder)
        try:
            inspect.signature(self._function).bind("task", "episode")
            fits = inspect.iscoroutinefunction(self._function)
        except TypeError:
            fits = False
        if not fits:
            raise InputError(f"config key agent.rollout: {name} must be like `async def rollout(task, episode)`")

    async def drive(self, task: Task, episode: Episode, course: Course) -> None:
        with course.stage("rollout"):
            result = await self._function(task, episode)
            if result is not None:
                answers = list(result) if isinstance(result, list | tuple) else [result]
                if not answers or not all(isinstance(it, Answer) and it.turn in episode.turns for it in answers):
                    raise StageError(f"it returned {result!r:.60}, not None, one of its answers or a list of them")
                course.chosen = [answer.turn for answer in answers]

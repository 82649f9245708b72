"""What drives episodes of several turns, and their limits."""

from typing import Annotated

from msgspec import Meta

from rollbook.schemas.config.rollout import NO_REWARD, RewardConfig
from rollbook.schemas.config.values import Count, Seconds, Section
from rollbook.schemas.errors import InputError

FIXED = tuple(f"agent.{key}" for key in ("tools", "environment", "rollout", "function", "command"))


class AgentConfig(Section, frozen=True):
    tools: tuple[str, ...] = ()
    environment: str | None = None
    rollout: str | None = None
    function: str | None = None
    command: str | None = None
    folder: str | None = None
    files: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    collect: tuple[str, ...] = ()
    max_turns: Annotated[int, Meta(ge=1, le=10_000)] = 32
    max_tokens: Count | None = None
    seconds: Seconds = 1200.0
    tool_seconds: Seconds = 60.0
    tool_characters: Count = 16_000
    concurrency: Count = 64

    def drivers(self) -> list[str]:
        """The keys that are set, of those that exclude each other."""
        given = {"tools": self.tools or self.environment, "rollout": self.rollout}
        given |= {"function": self.function, "command": self.command}
        return [key for key, value in given.items() if value]


def check(agent: AgentConfig, reward: RewardConfig) -> None:
    drivers = agent.drivers()
    if len(drivers) > 1:
        first = "tools or agent.environment" if drivers[0] == "tools" else drivers[0]
        raise InputError(f"config key agent.{drivers[1]} cannot be set together with agent.{first}")
    if (agent.files or agent.columns or agent.collect) and not (agent.function or agent.command):
        raise InputError(
            "config keys agent.files, agent.columns and agent.collect need agent.function or agent.command"
        )
    if reward.name == NO_REWARD and not (agent.environment or agent.rollout):
        raise InputError(f'config key reward.name can be "{NO_REWARD}" only with agent.environment or agent.rollout')
    if drivers and reward.overlong_buffer:
        raise InputError("config key reward.overlong_buffer is for single replies; a reward can measure an episode")

"""Where prompts come from, and how they are read."""

from rollbook.schemas.config.values import Count, Section
from rollbook.schemas.errors import InputError

FIXED = (
    "prompts.follow",
    "prompts.prompt_key",
    "prompts.label_key",
    "prompts.system",
    "prompts.chat",
    "prompts.shuffle",
)


class PromptsConfig(Section, frozen=True):
    path: str | None = None
    follow: bool = False
    prompt_key: str | None = None
    label_key: str | None = None
    system: str | None = None
    chat: bool = True
    shuffle: bool = True
    epochs: Count | None = None
    max_tokens: Count | None = None


def check(prompts: PromptsConfig) -> None:
    if prompts.follow and not prompts.path:
        raise InputError("config key prompts.follow needs prompts.path")

"""Where prompts come from, and how they are read."""

from typing import Annotated

from msgspec import Meta

from rollbook.schemas.config.values import Count, Section
from rollbook.schemas.errors import InputError

FIXED = (
    "prompts.weights",
    "prompts.follow",
    "prompts.prompt_key",
    "prompts.label_key",
    "prompts.system",
    "prompts.chat",
    "prompts.chat_template",
    "prompts.response_template",
    "prompts.shuffle",
)


class PromptsConfig(Section, frozen=True):
    path: str | tuple[str, ...] | None = None
    weights: tuple[Annotated[float, Meta(ge=1e-12, le=1e12)], ...] = ()
    follow: bool = False
    prompt_key: str | None = None
    label_key: str | None = None
    system: str | None = None
    chat: bool = True
    chat_template: str | None = None
    response_template: str | None = None
    shuffle: bool = True
    epochs: Count | None = None
    max_tokens: Count | None = None

    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) and self.path else tuple(self.path or ())


def check(prompts: PromptsConfig) -> None:
    paths = prompts.paths()
    if not all(paths):
        raise InputError("config key prompts.path lists an empty path")
    if prompts.weights and len(prompts.weights) != len(paths):
        raise InputError(f"config key prompts.weights has {len(prompts.weights)} weights for {len(paths)} paths")
    if prompts.follow and (len(paths) != 1 or "@[" in paths[0]):
        raise InputError("config key prompts.follow needs prompts.path to be one file, folder or glob, with no slice")

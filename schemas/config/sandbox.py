"""Where model-written code runs, and within what limits."""

from typing import Annotated, Literal

from msgspec import Meta

from rollbook.schemas.config.values import Count, Seconds, Section

VariableName = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]


class SandboxConfig(Section, frozen=True):
    kind: Literal["bubblewrap", "none"] = "bubblewrap"
    seconds: Seconds = 10.0
    memory_mb: Count = 2048
    output_mb: Annotated[int, Meta(ge=1, le=1024)] = 4
    disk_mb: Count = 1024
    processes: Count = 256
    read_only: tuple[str, ...] = ()
    variables: tuple[VariableName, ...] = ()

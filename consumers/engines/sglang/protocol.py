"""What the plugin and the process in front of its server agree on. They may run in different environments."""

from typing import NamedTuple

HANDLER = "rollbook-1"  # the number is that of the payloads and files


class Copy(NamedTuple):
    """Equal blocks of a checkpoint tensor and of a parameter. Offsets and strides count elements."""

    source: str
    parameter: str
    shape: tuple[int, ...]
    source_offset: int
    source_strides: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class Mapped(NamedTuple):
    copies: list[Copy]
    whole: list[str]  # tensors that the loader derives more from, so that a change must go through it

"""The memory and open files of processes over time, as Linux reports them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low

from msgspec import Struct

JUDGED_SECONDS = 60  # a shorter life says little
_MOST_GROWTH_MB, _MOST_GROWTH_FILES = 8, 8


class Usage(Struct, frozen=True):
    """Of a role's longest-lived process: the median in each quarter of its life."""

    role: str
    seconds: float
    megabytes: list[float]
    open_files: list[int]

    def growth(self) -> str | None:
        """The first quarter is its warm-up."""
        memory, files = self.megabytes[-1] - self.megabytes[1], self.open_files[-1] - self.open_files[1]
        if self.seconds >= JUDGED_SECONDS and (memory > _MOST_GROWTH_MB or files > _MOST_GROWTH_FILES):
            return f"a {self.role} grew by {memory:.0f} MB and {files} open files within {self.seconds:.0f} s"
        return None


class Life(Struct):
    role: str
    pid: int
    born: float
    seconds: float = 0.0
    megabytes: list[float] = []
    open_files: list[int] = []

    def measure(self, now: float) -> None:
        with suppress(OSError):  # it has just ended, or this is not Linux
            files = sum(1 for _ in Path(f"/proc/{self.pid}/fd").iterdir())
            if resident := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text()):
                self.seconds = now - self.born
                self.megabytes.append(round(int(resident[1]) * 1024 / 1e6, 1))
                self.open_files.append(files)


def summarise(lives: Sequence[Life]) -> list[Usage]:
    longest = {life.role: life for life in sorted(lives, key=lambda life: life.seconds) if len(life.megabytes) >= 4}
    found = []
    for role, life in sorted(longest.items()):
        count = len(life.megabytes)
        quarters = [slice(count * number // 4, count * (number + 1) // 4) for number in range(4)]
        megabytes = [median_low(life.megabytes[quarter]) for quarter in quarters]
        files = [median_low(life.open_files[quarter]) for quarter in quarters]
        found.append(Usage(role, round(life.seconds, 1), megabytes, files))
    return found

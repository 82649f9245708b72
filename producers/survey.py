"""What a person should know of some rows before a run spends time on them."""

from collections.abc import Iterable
from itertools import islice

import msgspec
import xxhash

from rollbook.producers.fields import Fields, extract
from rollbook.producers.rows import Row
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError, describe

TRIAL_ROWS = 1000
_FIRST_ROWS, _FIRST_BYTES = 50_000, 16 << 20
_REMEMBERED = 1_000_000


class Survey:
    def __init__(self) -> None:
        self.rows = self.bad = self.size = 0
        self.first_bad = ""
        self._seen: set[int] = set()
        self._repeats, self._first_repeat = 0, ""

    def add(self, row: Row, fields: Fields) -> None:
        self.rows += 1
        try:
            content = msgspec.json.encode((fields.prompt, fields.tools))
        except (TypeError, ValueError):  # intake refuses it
            return
        self.size += len(content)
        if (hash := xxhash.xxh3_64_intdigest(content)) in self._seen:
            self._repeats, self._first_repeat = self._repeats + 1, self._first_repeat or row.place()
        elif len(self._seen) < _REMEMBERED:
            self._seen.add(hash)

    def refuse(self, row: Row, error: InputError) -> str:
        reason = refusal(row, error)
        self.rows, self.bad, self.first_bad = self.rows + 1, self.bad + 1, self.first_bad or reason
        return reason

    def notices(self) -> list[str]:
        if not self._repeats:
            return []
        return [
            f"{self._repeats} of the {self.rows} rows looked at are duplicates of an earlier prompt, "
            f"the first at {self._first_repeat}; each is a task of its own"
        ]


def refusal(row: Row, error: InputError) -> str:
    return f"{row.place()}: {describe(error)}"


def check_usable(name: str, rows: int, bad: int, first_bad: str | None) -> None:
    """If none of the first rows can be used, the fault is the file's or the config's."""
    if not rows:
        raise InputError(f"{name} has no rows")
    if bad == rows:
        raise InputError(f"none of the first {rows} rows can be used. {first_bad}")


def look_over(rows: Iterable[Row], name: str, config: PromptsConfig) -> list[str]:
    """Notices about the first rows, for which no model is needed."""
    survey = Survey()
    for row in islice(rows, _FIRST_ROWS):
        try:
            survey.add(row, extract(row.read(), config))
        except InputError as error:
            survey.refuse(row, error)
        if survey.size > _FIRST_BYTES or survey.bad == survey.rows == TRIAL_ROWS:
            break
    check_usable(name, survey.rows, survey.bad, survey.first_bad)
    return survey.notices()

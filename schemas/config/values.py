"""The kinds of value that settings have."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollbook.schemas.errors import InputError

LARGEST = 1e38  # keeps out infinity and NaN, and what float32 cannot hold
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Amount = Annotated[float, Meta(ge=0, le=LARGEST)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Precision = Literal["auto", "float32", "bfloat16"]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


def checked_url(url: str, source: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        raise InputError(f"{source} must be like http://HOST:PORT, with no password and no query")
    return url.rstrip("/")

"""Failures that a person can act on. Each message is one line with the cause and, where there is one, the cure."""

import re

EXIT_CODE = 2  # of a command that ends with one of these
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class RollbookError(Exception):
    """Shown without a traceback. A role that ends with one is not restarted."""


class InputError(RollbookError):
    """The caller's config, file or request is at fault."""


class DamagedError(RollbookError):
    """Stored bytes are missing or do not match their hash."""


class FencedError(RollbookError):
    """Another process holds the role now."""


class UnavailableError(RollbookError):
    """A server did not answer, or failed while answering. The same call may succeed later."""


def describe(error: BaseException) -> str:
    """Any exception as one bounded line."""
    text = " ".join(str(error).split())
    if not isinstance(error, RollbookError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text[:1000]


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal cannot obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)

"""Failures that a person can act on. Each message is one line with the cause and, where there is one, the cure."""

import os
import re

EXIT_CODE = 2  # of a command that ends with one of these
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SECRET_NAME = re.compile(r"(?:^|_)(?:KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD)(?:_ID)?$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/@]{1,256}@")
_SHORTEST_SECRET = 6  # hiding a value such as "1" or "none" would garble every message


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


class LimitError(RollbookError):
    """An episode has no turns or tokens left. It is scored as it stands."""


def check_format(subject: str, found: object, known: object, kind: str = "format") -> None:
    if found != known:
        raise InputError(f"{subject} has {kind} {found}; upgrade Rollbook to read it")


def describe(error: BaseException) -> str:
    """Any exception as one bounded line, with no secret in it."""
    text = " ".join(redacted(str(error)).split())
    if not isinstance(error, RollbookError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text[:1000].encode(errors="replace").decode()


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal cannot obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def redacted(text: str) -> str:
    """The text without passwords in URLs, or the values of variables named like `HF_TOKEN` and `OPENAI_API_KEY`."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"${name}")
    return _URL_PASSWORD.sub(r"\1***@", text)

"""Seeded damage to bytes and to values, and a tally of how a parser took it. `FUZZ_SCALE` multiplies the rounds."""

import math
import os
import traceback
from collections import Counter
from random import Random

from rollbook.schemas.errors import RollbookError, describe

NUMBERS = [0, 1, 2, 3, -1, 255, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, 0.5, 1.0, -1.0, 1e-300, 1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "a", ":", "a:b", "/", "..", "../a", "~nobody-here/a", "\0", "\n", "é", "²", "{", "[", "9" * 5000]
_SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\xff\xc1\n\r\t\"',;\\{}[]:=.-09"),
    *(b"\xed\xa0\x80", b"\\ud800", b"\\u0000", b"\xef\xbb\xbf", b"null", b"1e999", b"9" * 5000, b"\xff" * 8),
    *(b"[" * 3000, b'{"a":' * 3000, b"\x91" * 3000, b"\xdd\x7f\xff\xff\xff"),
]


def rounds(count):
    return range(count * int(os.environ.get("FUZZ_SCALE", "1")))


def damaged(random, data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, other = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        match random.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + random.randint(1, 8)]
            case 2:
                data[at:at] = data[other : other + random.randint(1, 40)]
            case 3 | 4:
                data[at : at + random.randrange(2)] = random.choice(_SPLINTERS)
            case _ if at < len(data):
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def anything(random, depth=2):
    match random.randrange(6 if depth else 4):
        case 4:
            return [anything(random, depth - 1) for _ in range(random.randrange(3))]
        case 5:
            return {random.choice(TEXTS): anything(random, depth - 1) for _ in range(random.randrange(3))}
        case kind:
            return random.choice([NUMBERS, FLOATS, TEXTS, [None, True, False]][kind])


def altered(random, value):
    """A copy with one part, at any depth, replaced or left out."""
    if not isinstance(value, list | dict) or not value or random.random() < 0.05:
        return anything(random)
    value, key = value.copy(), random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = altered(random, value[key])
    return value


def fuzz(count, make, parse, expected=RollbookError):
    """Parse `count` inputs. Some must be taken and some refused, and a refusal must be our own, and printable."""
    outcomes, escapes = Counter(), {}
    for seed in rounds(count):
        given = make(Random(seed))
        try:
            parse(given)
            outcomes["taken"] += 1
        except expected as error:
            describe(error).encode(errors="backslashreplace")
            outcomes["refused"] += 1
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # Rust's panics are no `Exception`
            ours = [it for it in traceback.extract_tb(error.__traceback__) if "/rollbook/" in it.filename][-1:]
            place = [f"{it.filename}:{it.lineno}" for it in ours]
            escapes.setdefault(f"{type(error).__name__} at {place}", f"seed {seed}: {error!s:.200}: {given!r:.200}")
    assert not escapes, "\n".join(f"{place}\n    {case}" for place, case in escapes.items())
    assert outcomes["taken"] and outcomes["refused"], outcomes

"""Built-in rewards for problems with one right answer."""

import re
from fractions import Fraction

_NUMBER = r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/0*[1-9]\d*(?!\.\d))?"
_NUMBERS = re.compile(_NUMBER)
_PLAIN = re.compile(rf"[\s$*]*({_NUMBER})[\s$*%.]*")
_MARKER = re.compile(r"^[ \t]*A:|####|\banswer(?: is\b[ \t*]*:?|[ \t*]*:)|<answer>", re.IGNORECASE | re.MULTILINE)
_FORMULA = re.compile(r"[\\^{}\[\]]|\([^()]*,[^()]*\)|\b\d+[a-z]\b|\b[a-z] ?[-+] ?\d")
_BOXED = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MAX_ANSWER = 1000  # characters; no true answer is longer, and huge numbers are slow to parse


def last_number(response: str, label: object) -> float:
    """1 if the last number in the response is the label's."""
    expected = _last(_final_answer(_label_text(label)))
    if expected is None:
        raise ValueError(f"the label {label!r:.60} holds no number")
    return float(_last(response) == expected)


def math(response: str, label: object) -> float:
    r"""1 if the final answer equals the label's.

    The final answer is the last `\boxed{}`, or else what follows the last `####`, `A:`, `Answer:` or `answer is`,
    or else the last number. Answers that are not plain numbers are compared by math-verify.
    """
    expected, found = _final_answer(_label_text(label)), _final_answer(response)
    if found == expected:
        return 1.0
    number = _plain(expected)
    if number is not None and not _BOXED.search(response):
        marked = _marked(response)
        if marked is None or not _NUMBERS.search(marked):
            return float(_last(response) == number)
        if not _FORMULA.search(marked):
            return float(_value(_NUMBERS.findall(marked.rpartition("=")[2]) or _NUMBERS.findall(marked), 0) == number)
    if number is not None and _plain(found) is not None:
        return float(_plain(found) == number)
    return float(_equivalent(expected, found, whole=found == response.strip()))


def _label_text(label: object) -> str:
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if isinstance(label, bool) or not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError(f"the label must be a number or text, not {label!r:.60}")
    return str(Fraction(str(label))) if isinstance(label, float) else str(label)


def _final_answer(text: str) -> str:
    for answer in (boxed(text), _marked(text)):
        if answer:
            return answer
    return text.strip()


def boxed(text: str) -> str | None:
    start = max((match.end() for match in _BOXED.finditer(text)), default=len(text))
    depth = 1
    for end, character in enumerate(text[start : start + _MAX_ANSWER], start):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[start:end].strip()
    return None


def _marked(text: str) -> str | None:
    """The first line after the last marker."""
    start = max((match.end() for match in _MARKER.finditer(text)), default=None)
    return None if start is None else text[start:].lstrip().partition("\n")[0].partition("</answer>")[0].strip()


def _plain(text: str) -> Fraction | None:
    match = _PLAIN.fullmatch(text) if len(text) <= _MAX_ANSWER else None
    return _value([match[1]], 0) if match else None


def _last(text: str) -> Fraction | None:
    return _value(_NUMBERS.findall(text.replace("\N{MINUS SIGN}", "-")), -1)


def _value(numbers: list[str], index: int) -> Fraction | None:
    if not numbers or len(numbers[index]) > _MAX_ANSWER:
        return None
    numerator, _, denominator = numbers[index].replace(",", "").replace("$", "").partition("/")
    return Fraction(numerator) / int(denominator or 1)


def _equivalent(expected: str, found: str, *, whole: bool) -> bool:
    from math_verify import parse, verify  # its import takes a second, and plain numbers do not need it

    def formula(text: str) -> str:
        return text if "$" in text or "\\(" in text else f"\\boxed{{{text.removesuffix('.')}}}"

    candidates = parse(found) if whole else []
    return bool(verify(parse(formula(expected)), candidates or parse(formula(found[:_MAX_ANSWER]))))

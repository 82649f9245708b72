"""Built-in rewards for answers that are text."""

import re
import string
import unicodedata
from collections import Counter

from rollbook.consumers.rewards.maths import boxed

_ARTICLES = frozenset(("a", "an", "the"))
_IDEOGRAPH = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")  # these scripts put no spaces between words
_DRESSING = re.compile(r"\\(?:text|math)[a-z]*|[*_`${}]")
_MARKER = re.compile(r"(?:\b(?:answer|choice|option)(?: is\b:?| ?:)|####)\s*(?:(?:option|choice) )?", re.IGNORECASE)
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\].:]*")
_LEADING = re.compile(r"[(\[]?([A-Z])[)\].:,](?!\w)|\(([a-z])\)")
# A capital that stands alone, unless it reads as the article or the pronoun.
_LETTER = re.compile(r"(?<![\w'\u2019-])(?![AI] (?!(?:is|or|and|because|since|as)\b)[a-z])([A-Z])(?![\w'\u2019-])")
_HEDGE = re.compile(r"\(?[A-Z]\)?(?:, | ?/ ?| or | and )\(?(?!I )[A-Z]\b")


def exact(response: str, label: object, ignore_case: bool = False) -> float:
    """1 if the answer is the label, or one of a list of them, but for the space around it."""
    fold = str.casefold if ignore_case else str
    return float(fold(_answer(response)) in [fold(text) for text in _accepted(label)])


def f1(response: str, label: object) -> float:
    """SQuAD's overlap of words, with the best of a list of labels."""
    found = _words(_answer(response))

    def overlap(text: str) -> float:
        expected = _words(text)
        if not expected:
            return float(_answer(response).casefold() == text.casefold())
        return 2 * (found & expected).total() / (found.total() + expected.total())

    return max(map(overlap, _accepted(label)))


def regex(response: str, label: object = None, pattern: str | None = None) -> float:
    """1 if the label, a pattern, is found. Or 1 if `pattern` is, and what its group last caught is the label."""
    if pattern is None:
        return float(any(re.search(text, response) for text in _accepted(label, trim=False)))
    matches = list(re.finditer(pattern, response))
    if not re.compile(pattern).groups:
        return float(bool(matches))
    accepted = _accepted(label)
    return float(bool(matches) and (matches[-1][1] or "").strip() in accepted)


def choice(response: str, label: object, first_index: int | None = None) -> float:
    """1 if the one letter that the response chooses is the label's."""
    return float(_chosen(_answer(response)) in [_letter(text, first_index) for text in _accepted(label)])


def _letter(label: str, first_index: int | None) -> str:
    if first_index is not None and label.isdecimal() and 0 <= int(label) - first_index < 26:
        return string.ascii_uppercase[int(label) - first_index]
    if match := _ALONE.fullmatch(label) or _LEADING.match(label):
        return (match[1] or match[2]).upper()
    raise ValueError(f"the label {label!r:.60} is not a letter; for a number, give the option first_index, 0 or 1")


def _chosen(answer: str) -> str | None:
    text = _DRESSING.sub("", boxed(answer) or answer).strip()
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() : marker.end() + 200].partition("\n")[0].strip()
        if _HEDGE.match(rest):
            return None
        if match := _ALONE.fullmatch(rest) or _LEADING.match(rest) or _LETTER.match(rest):
            return (match[1] or match[2]).upper()
    listed = sum(bool(_LEADING.match(line.strip())) for line in text.splitlines())
    if not _HEDGE.match(text) and listed <= 1 and (match := _ALONE.fullmatch(text) or _LEADING.match(text)):
        return (match[1] or match[2]).upper()
    letters: set[str] = set(_LETTER.findall(text))
    return letters.pop() if len(letters) == 1 else None


def _answer(response: str) -> str:
    """What follows the reasoning, and of that what the last `<answer>` element holds, if there is one."""
    text = response.rpartition("</think>")[2]
    inside, closed, _ = text.rpartition("</answer>")
    return (inside.rpartition("<answer>")[2] if closed and "<answer>" in inside else text).strip()


def _accepted(label: object, *, trim: bool = True) -> list[str]:
    labels = label if isinstance(label, list) else [label]
    if not labels or not all(isinstance(it, str | int | float) and str(it).strip() for it in labels):
        raise ValueError(f"the label must be text, a number or a list of them, not {label!r:.60}")
    return [str(it).strip() if trim else str(it) for it in labels]


def _words(text: str) -> Counter[str]:
    kept = (it for it in text.casefold() if it not in string.punctuation and unicodedata.category(it)[0] != "P")
    return Counter(word for word in _IDEOGRAPH.sub(r" \g<0> ", "".join(kept)).split() if word not in _ARTICLES)

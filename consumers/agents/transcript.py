"""What is saved of an episode: the tokens of each turn and the results of tools, under keys, and at last its samples.

A worker that takes an episode over runs it again from its start. Whatever is asked as before is answered from here.
Entries are only ever added, so the bytes written grow with the tokens.
"""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from rollbook.consumers.rollout.drafts import Draft
from rollbook.schemas.samples import MaskSpan, Sample, VersionSpan

_TURN, _NOTE = "turn", "note"  # an entry is a sample with its kind as the text and its key as the seed
EMPTY = Sample(0, 0, np.zeros(0, np.int32), np.zeros(0, np.float32), (), ())


class Transcript:
    def __init__(self, entries: Iterable[Sample]) -> None:
        self.samples: list[Sample] = []  # if the episode has ended
        self.notes: dict[int, str] = {}
        self._drafts: dict[int, Draft] = {}
        for entry in entries:
            if entry.episode:
                self.samples.append(entry)
            elif entry.text == _NOTE:
                self.notes[entry.seed] = entry.details
            else:
                self._drafts.setdefault(entry.seed, Draft(0, entry.seed, 0, 0)).extend(entry)
        self.unclaimed = set(self._drafts)  # saved turns that nothing has asked for yet
        self._open: dict[int, tuple[int, int]] = {}  # how many tokens and blocks of experts are saved
        self._unsaved: list[Sample] = []

    def draft(self, key: int) -> Draft:
        self.unclaimed.discard(key)
        draft = self._drafts.setdefault(key, Draft(0, key, 0, 0))
        if not draft.finish_reason:
            self._open.setdefault(key, (len(draft.tokens), len(draft.experts)))
        return draft

    def note(self, key: int, json: str) -> None:
        self.notes[key] = json
        self._unsaved.append(replace(EMPTY, seed=key, text=_NOTE, details=json))

    def end(self, samples: list[Sample]) -> None:
        self._unsaved += samples

    def take_unsaved(self) -> list[Sample]:
        entries, self._unsaved = self._unsaved, []
        for key, (tokens, blocks) in list(self._open.items()):
            draft = self._drafts[key]
            if len(draft.tokens) > tokens or draft.finish_reason:
                entries.append(_entry(draft, tokens, blocks))
            self._open[key] = len(draft.tokens), len(draft.experts)
            if draft.finish_reason:
                del self._open[key]
        return entries


def _entry(draft: Draft, tokens: int, blocks: int) -> Sample:
    versions, skipped = list[VersionSpan](), tokens
    for span in draft.versions:
        versions += [replace(span, length=span.length - skipped)] if span.length > skipped else []
        skipped = max(0, skipped - span.length)
    count, experts = len(draft.tokens) - tokens, draft.experts[blocks:]
    return Sample(
        0,
        draft.seed,
        np.array(draft.tokens[tokens:], np.int32),
        np.array(draft.logprobs[tokens:], np.float32),
        versions,
        [MaskSpan(True, count)] if count else [],
        draft.finish_reason,
        text=_TURN,
        experts=np.concatenate(experts) if experts else None,
    )

"""An episode's turns as a tree, and the samples that its branches make. Each sampled token is trained at most once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, takewhile

import msgspec
import numpy as np
from msgspec import Struct

from rollbook.consumers.agents.chat import Message
from rollbook.consumers.rollout.drafts import Draft
from rollbook.schemas.samples import MaskSpan, Sample, VersionSpan


class Turn(Struct, eq=False):
    key: int  # a hash of every token before its reply, and of what was asked for
    parent: "Turn | None"
    context: list[int]  # between the parent's reply and its own
    draft: Draft
    messages: list[Message]  # those of the context, and then its reply
    text: str = ""  # of the reply, with any reasoning and calls

    def ancestry(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.parent

    def path(self) -> list["Turn"]:
        return list(self.ancestry())[::-1]

    def prompt(self) -> list[int]:
        tokens: list[int] = []
        for turn in self.path():
            tokens += turn.context
            tokens += turn.draft.tokens if turn is not self else ()
        return tokens

    @property
    def length(self) -> int:
        return self.draft.prompt_length + len(self.draft.tokens)


def branches(turns: Sequence[Turn], chosen: Sequence[Turn] | None) -> list[tuple[list[Turn], bool]]:
    """Runs of turns that hold each turn once, and whether each is trained. The one that rewards judge comes last.

    A turn that several branches share goes to the last of them. Turns that lead to no chosen one are kept, untrained.
    """
    taken: set[Turn] = set()
    found = []
    for ends, trained in ((turns if chosen is None else chosen, True), (turns, False)):
        for end in reversed(ends):
            if run := list(takewhile(lambda turn: turn not in taken, end.ancestry())):
                taken.update(run)
                found.append((run[::-1], trained))
    return found[::-1]


def sample_of(run: list[Turn], trained: bool) -> Sample:
    """All before the run's first reply is the prompt. A later context takes the version of the reply that follows."""
    tokens: list[int] = []
    logprobs: list[float] = []
    versions: list[VersionSpan] = []
    mask: list[MaskSpan] = []
    for turn in run:
        context, draft = turn.context if tokens else [], turn.draft
        tokens += context + draft.tokens
        logprobs += [0.0] * len(context) + draft.logprobs
        versions += [msgspec.structs.replace(draft.versions[0], length=len(context)), *draft.versions]
        mask += [MaskSpan(False, len(context)), MaskSpan(trained, len(draft.tokens))]
    path = run[-1].path()
    experts = [rows for turn in path for rows in turn.draft.experts]
    return Sample(
        0,
        run[0].draft.seed,
        np.array(tokens, np.int32),
        np.array(logprobs, np.float32),
        [VersionSpan(*key, _total(spans)) for key, spans in groupby(versions, lambda it: (it.version, it.step))],
        [
            MaskSpan(key, _total(spans))
            for key, spans in groupby((it for it in mask if it.length), lambda it: it.trained)
        ],
        run[-1].draft.finish_reason,
        text=run[-1].text,
        experts=np.concatenate(experts) if experts else None,
        own_prompt=np.array(run[0].prompt(), np.int32),
        messages=msgspec.json.encode(list(chain.from_iterable(turn.messages for turn in path))).decode(),
    )


def _total(spans: Iterable[VersionSpan | MaskSpan]) -> int:
    return sum(span.length for span in spans)

"""Samples in the making. Their tokens are only ever added to."""

import math

import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from rollbook.consumers.engines.engine import Draw, Piece
from rollbook.schemas.records import FinishReason
from rollbook.schemas.samples import MaskSpan, Sample, VersionSpan


def seed_of(run_seed: int, task: str, index: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{task}/{index}".encode(), run_seed) >> 1


class Draft(Struct):
    index: int
    seed: int
    limit: int
    prompt_length: int
    tokens: list[int] = []
    logprobs: list[float] = []
    versions: list[VersionSpan] = []
    finish_reason: FinishReason | None = None
    experts: list[NDArray[np.int16]] = []

    @classmethod
    def resume(cls, sample: Sample, limit: int, prompt_length: int) -> "Draft":
        draft = cls(sample.index, sample.seed, limit, prompt_length, sample.tokens.tolist(), sample.logprobs.tolist())
        draft.versions, draft.finish_reason = list(sample.versions), sample.finish_reason
        draft.experts = [] if sample.experts is None else [sample.experts]
        return draft

    def draw(self) -> Draw:
        return Draw(self.index, self.seed, list(self.tokens), self.limit - len(self.tokens), self._routed())

    def take(self, piece: Piece) -> str | None:
        """Add a piece, or say what is wrong with it."""
        count = len(piece.tokens)
        if piece.error:
            return piece.error
        if count != len(piece.logprobs) or not all(map(math.isfinite, piece.logprobs)):
            return "the engine did not give a finite logprob for each token"
        if len(self.tokens) + count > self.limit or (piece.finish_reason and not (self.tokens or count)):
            return "the engine gave more tokens than were asked for, or none"
        if piece.experts:
            positions = self.prompt_length + len(self.tokens) + count - 1 - self._routed()
            if positions <= 0 or len(piece.experts) % (2 * positions):
                return "the engine did not give routed experts for each position"
            self.experts.append(np.frombuffer(piece.experts, "<i2").reshape(positions, -1))
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        if self.versions and self.versions[-1].version == piece.version:
            count += self.versions.pop().length
        if count:
            self.versions.append(VersionSpan(piece.version, piece.step, count))
        self.finish_reason = piece.finish_reason or ("length" if len(self.tokens) == self.limit else None)
        return None

    def sample(self, text: str = "") -> Sample:
        return Sample(
            self.index,
            self.seed,
            np.array(self.tokens, np.int32),
            np.array(self.logprobs, np.float32),
            list(self.versions),
            [MaskSpan(True, len(self.tokens))] if self.tokens else [],
            self.finish_reason,
            None,
            text,
            np.concatenate(self.experts) if self.experts else None,
        )

    def _routed(self) -> int:
        return sum(map(len, self.experts))

"""Samples in the making. Their tokens are only ever added to."""

import math

import numpy as np
import xxhash
from msgspec import Struct

from rollbook.consumers.engines.engine import Draw, Piece
from rollbook.schemas.records import FinishReason
from rollbook.schemas.samples import MaskSpan, Sample, VersionSpan


def seed_of(run_seed: int, task: str, index: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{task}/{index}".encode(), run_seed) >> 1


class Draft(Struct):
    index: int
    seed: int
    limit: int
    tokens: list[int] = []
    logprobs: list[float] = []
    versions: list[VersionSpan] = []
    finish_reason: FinishReason | None = None

    @classmethod
    def resume(cls, sample: Sample, limit: int) -> "Draft":
        tokens, logprobs = sample.tokens.tolist(), sample.logprobs.tolist()
        return cls(sample.index, sample.seed, limit, tokens, logprobs, list(sample.versions), sample.finish_reason)

    def draw(self) -> Draw:
        return Draw(self.index, self.seed, list(self.tokens), self.limit - len(self.tokens))

    def take(self, piece: Piece) -> str | None:
        """Add a piece, or say what is wrong with it."""
        count = len(piece.tokens)
        if piece.error:
            return piece.error
        if count != len(piece.logprobs) or not all(map(math.isfinite, piece.logprobs)):
            return "the engine did not give a finite logprob for each token"
        if len(self.tokens) + count > self.limit or (piece.finish_reason and not (self.tokens or count)):
            return "the engine gave more tokens than were asked for, or none"
        self.tokens += piece.tokens
        self.logprobs += piece.logprobs
        if self.versions and self.versions[-1].version == piece.version:
            count += self.versions.pop().length
        if count:
            self.versions.append(VersionSpan(piece.version, piece.step, count))
        self.finish_reason = piece.finish_reason or ("length" if len(self.tokens) == self.limit else None)
        return None

    def sample(self, reward: float | None = None, text: str = "") -> Sample:
        return Sample(
            self.index,
            self.seed,
            np.array(self.tokens, np.int32),
            np.array(self.logprobs, np.float32),
            list(self.versions),
            [MaskSpan(True, len(self.tokens))] if self.tokens else [],
            self.finish_reason,
            reward,
            text,
        )

"""Samples in the making. Their tokens are only ever added to."""

import math
from collections.abc import Callable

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
    routed_before: int = 0  # positions of the prompt whose routed experts an earlier turn holds
    cut_short: bool = False  # it ended at a stop sequence, and the engine does not know
    watch: Callable[[list[int]], int | None] | None = None  # sees new tokens, and may say after how many to stop

    def extend(self, saved: Sample) -> "Draft":
        self.tokens += saved.tokens.tolist()
        self.logprobs += saved.logprobs.tolist()
        self.versions += saved.versions
        self.experts += [] if saved.experts is None else [saved.experts]
        self.finish_reason = saved.finish_reason
        return self

    def draw(self) -> Draw:
        return Draw(self.index, self.seed, list(self.tokens), self.limit - len(self.tokens), self.routed())

    def take(self, piece: Piece) -> str | None:
        """Add a piece, or say what is wrong with it."""
        count = len(piece.tokens)
        if piece.error:
            return piece.error
        if count != len(piece.logprobs) or not all(map(math.isfinite, piece.logprobs)):
            return "the engine did not give a finite logprob for each token"
        if len(self.tokens) + count > self.limit or (piece.finish_reason and not (self.tokens or count)):
            return "the engine gave more tokens than were asked for, or none"
        positions = self.prompt_length + len(self.tokens) + count - 1 - self.routed()
        if piece.experts and (positions <= 0 or len(piece.experts) % (2 * positions)):
            return "the engine did not give routed experts for each position"
        if self.watch and (kept := self.watch(piece.tokens)) is not None:
            self.cut_short, count = True, kept
        if piece.experts:
            rows = np.frombuffer(piece.experts, "<i2").reshape(positions, -1)
            self.experts.append(rows[: positions - len(piece.tokens) + count])
        self.tokens += piece.tokens[:count]
        self.logprobs += piece.logprobs[:count]
        if self.versions and self.versions[-1].version == piece.version:
            count += self.versions.pop().length
        if count:
            self.versions.append(VersionSpan(piece.version, piece.step, count))
        ended = "stop" if self.cut_short else piece.finish_reason
        self.finish_reason = ended or ("length" if len(self.tokens) == self.limit else None)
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

    def routed(self) -> int:
        return self.routed_before + sum(map(len, self.experts))

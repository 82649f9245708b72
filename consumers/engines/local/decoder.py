"""The batch of running samples. Samples join and leave between tokens, and so do weights."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from msgspec import Struct
from transformers import PreTrainedModel

from rollbook.consumers.engines.engine import Draw, Piece, Request
from rollbook.consumers.engines.local import sampling
from rollbook.consumers.engines.local.cohorts import Cohort, EvenCohort, PaddedCohort
from rollbook.consumers.models import cpu, forward, loading
from rollbook.consumers.models.conversion import to_torch
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config.engines import EngineConfig
from rollbook.schemas.records import FinishReason, Version


class Sequence(Struct, eq=False):
    request: Request
    prompt: tuple[int, ...]
    draw: Draw
    tokens: list[int]
    done: bool = False  # set from outside to cancel it

    @property
    def context(self) -> tuple[int, ...]:
        return (*self.prompt, *self.tokens)


class Decoder:
    """Not thread-safe: one call at a time."""

    def __init__(self, folder: Path, config: EngineConfig, device: torch.device) -> None:
        self._folder, self._config, self._device = folder, config, device
        self._model: PreTrainedModel | None = None
        self._padded = False
        self._waiting: deque[Sequence] = deque()
        self._running: list[tuple[Cohort, list[Sequence]]] = []
        self.version: Version | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def install(self, weights: Weights, version: Version) -> None:
        """Running samples are prefilled again, so that each token comes wholly from the version it is marked with."""
        self._waiting.extendleft(reversed([sequence for _, sequences in self._running for sequence in sequences]))
        self._running, self.version = [], None
        own = loading.own_tensors(self._model) if self._model else {}
        if {name: tuple(t.shape) for name, t in own.items()} == {name: t.shape for name, t in weights.items()}:
            for name, tensor in own.items():
                tensor.copy_(to_torch(weights[name]))
        else:  # the first version, or a model that renames or fuses a checkpoint's tensors
            self._model, own = None, {}
            dtype = loading.compute_dtype(self._config.precision, self._device, weights)
            self._model = loading.build(self._folder, weights, dtype, self._device)
            cpu.use_onednn(self._model, trained=False)
            self._padded = forward.can_pad(self._model)
        self.version = version

    @torch.inference_mode()
    def step(self, arrivals: list[Sequence]) -> list[tuple[Sequence, Piece]]:
        """One token for each running sample."""
        self._waiting.extend(arrivals)
        self._running = [(cohort, sequences) for cohort, sequences in self._advance() if sequences]
        self._admit()
        return [produced for cohort, sequences in self._running for produced in self._sample(cohort, sequences)]

    def clear(self) -> None:
        self._waiting.clear()
        self._running = []

    def _advance(self) -> Iterator[tuple[Cohort, list[Sequence]]]:
        for cohort, sequences in self._running:
            rows = [row for row, sequence in enumerate(sequences) if not sequence.done]
            if rows:
                cohort.advance(rows, [sequences[row].tokens[-1] for row in rows])
            yield cohort, [sequences[row] for row in rows]

    def _admit(self) -> None:
        assert self._model
        joining = self._next_prefill()
        if joining and self._padded:
            cohort = PaddedCohort(self._model, [s.prompt for s in joining], [s.tokens for s in joining])
            if self._running and isinstance(running := self._running[0][0], PaddedCohort):
                running.absorb(cohort)
                self._running[0][1].extend(joining)
            else:
                self._running.append((cohort, joining))
        else:
            for _, same in groupby(sorted(joining, key=lambda s: len(s.context)), lambda s: len(s.context)):
                sequences = list(same)
                self._running.append((EvenCohort(self._model, [s.context for s in sequences]), sequences))

    def _next_prefill(self) -> list[Sequence]:
        """The first waiting samples, as many as there is room for."""
        room = self._config.max_samples - sum(len(sequences) for _, sequences in self._running)
        joining: list[Sequence] = []
        prompts: set[tuple[int, ...]] = set()
        longest_prompt = longest_begun = 0
        while self._waiting and len(joining) < room:
            sequence = self._waiting[0]
            if not sequence.done:
                prompts.add(sequence.prompt)
                longest_prompt = max(longest_prompt, len(sequence.prompt))
                longest_begun = max(longest_begun, len(sequence.tokens))
                cost = len(prompts) * longest_prompt + (len(joining) + 1) * longest_begun
                if joining and cost > self._config.prefill_tokens:
                    break
                joining.append(sequence)
            self._waiting.popleft()
        return joining

    def _sample(self, cohort: Cohort, sequences: list[Sequence]) -> Iterator[tuple[Sequence, Piece]]:
        assert self.version
        id, step = self.version.id, self.version.step
        tokens, logprobs = sampling.sample(
            cohort.logits,
            [sequence.request.temperature for sequence in sequences],
            [sequence.request.top_p for sequence in sequences],
            [sampling.uniform(sequence.draw.seed, len(sequence.tokens)) for sequence in sequences],
        )
        for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=True):
            if math.isfinite(logprob):
                sequence.tokens.append(token)
                piece = Piece(sequence.draw.index, [token], [logprob], id, step, _finish_reason(sequence))
            else:
                piece = Piece(sequence.draw.index, [], [], id, step, error="the model's logits are not finite")
            if piece.is_last:
                sequence.done = True
            yield sequence, piece


def _finish_reason(sequence: Sequence) -> FinishReason | None:
    if sequence.tokens[-1] in sequence.request.stop_tokens:
        return "stop"
    return "length" if len(sequence.tokens) >= len(sequence.draw.tokens) + sequence.draw.max_new_tokens else None

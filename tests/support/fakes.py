"""Working stand-ins. The log and the engine pass the same contract suites as the real ones."""

import asyncio
import random

from msgspec.structs import replace

from rollbook.consumers.engines.engine import Piece
from rollbook.schemas.errors import InputError


class MemoryLog:
    name = "the log in memory"

    def __init__(self, records=()):
        self.records = list(records)
        self.before_append = self.after_append = lambda: None

    def append(self, record):
        self.before_append()
        self.records.append(record)
        self.after_append()
        return len(self.records) - 1

    def read(self, offset):
        return enumerate(self.records[offset:], offset)

    def end(self):
        return len(self.records)

    def close(self):
        pass


class FakeEngine:
    """A token depends only on its seed and position. `hook` is awaited before each, and may delay, fail or end it."""

    def __init__(self, vocabulary=258):
        self.vocabulary = vocabulary
        self.version = self.step = 0
        self.requests = []
        self.tokens_made = 0
        self.hook = None

    @property
    def draws(self):
        """What was asked for, probes aside."""
        return [draw for request in self.requests if request.prompt != [0] for draw in request.draws]

    async def generate(self, request):
        self.requests.append(request)
        if not request.prompt or not all(0 <= token < self.vocabulary for token in request.prompt):
            raise InputError("the prompt is empty or holds a token id outside the vocabulary")
        running = {draw.index: (draw, list(draw.tokens)) for draw in request.draws}
        while running:
            await asyncio.sleep(0)
            for index, (draw, tokens) in list(running.items()):
                order = await self.hook(request, index, len(tokens)) if self.hook else None
                if order == "abort":
                    return
                if order == "fail":
                    del running[index]
                    yield [Piece(index, [], [], self.version, self.step, error="a made-up fault")]
                    continue
                tokens.append(random.Random(f"{draw.seed}/{len(tokens)}").randrange(2, self.vocabulary))
                self.tokens_made += request.prompt != [0]
                full = len(tokens) == len(draw.tokens) + draw.max_new_tokens
                reason = "stop" if tokens[-1] in request.stop_tokens else "length" if full else None
                if reason:
                    del running[index]
                yield [Piece(index, tokens[-1:], [-0.5], self.version, self.step, None if order == "hush" else reason)]


class FakeScorer:
    error = None

    async def score(self, group, limit, watch):
        rewards = [None if self.error else float(sample.tokens[0] % 2) for sample in group.samples]
        samples = [replace(s, reward=r, error=self.error) for s, r in zip(group.samples, rewards, strict=True)]
        return replace(group, samples=samples)

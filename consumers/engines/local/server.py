"""The local engine's requests and weights. The model runs on one thread, and this side never blocks on it."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollbook.consumers.engines.engine import Piece, Request
from rollbook.consumers.engines.local.decoder import Decoder, Sequence
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.errors import InputError, UnavailableError, describe
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Version

T = TypeVar("T")
_Outlet = asyncio.Queue[list[Piece] | UnavailableError]
_GATHER_SECONDS = 0.005  # requests leased together arrive a moment apart, and one prefill for all is cheaper
_REASSURE_SECONDS = 0.5
logger = logging.getLogger(__name__)


class LocalEngine:
    """Implements `Engine` and `Host`. It serves only while `run` is running."""

    def __init__(self, decoder: Decoder, facts: ModelFacts) -> None:
        self._decoder, self._facts = decoder, facts
        self._thread = ThreadPoolExecutor(1, "model")
        self._turn = asyncio.Lock()
        self._arrivals: list[Sequence] = []
        self._outlets: dict[Sequence, _Outlet] = {}
        self._work = asyncio.Event()
        self._changed = asyncio.Event()
        self._fault: str | None = None

    async def generate(self, request: Request) -> AsyncGenerator[list[Piece], None]:
        self._check(request)
        while not self._fault and not (self._decoder.version and self._decoder.version.id >= request.min_version):
            await self._changed.wait()
        if self._fault:
            raise UnavailableError(f"the engine is out of service: {self._fault}")
        outlet: _Outlet = asyncio.Queue()
        prompt = tuple(request.prompt)
        sequences = [Sequence(request, prompt, draw, list(draw.tokens)) for draw in request.draws]
        self._outlets.update(dict.fromkeys(sequences, outlet))
        self._arrivals += sequences
        self._work.set()
        try:
            unfinished = len(sequences)
            while unfinished:
                pieces = await outlet.get()
                if isinstance(pieces, UnavailableError):
                    raise pieces
                unfinished -= sum(bool(piece.finish_reason or piece.error) for piece in pieces)
                yield pieces
        finally:
            for sequence in sequences:
                sequence.done = True
                del self._outlets[sequence]

    async def install(self, weights: Weights, version: Version) -> None:
        async with self._turn:
            await self._on_thread(lambda: self._decoder.install(weights, version))
        self._set_fault(None)

    async def suspend(self, reason: str) -> None:
        async with self._turn:
            self._set_fault(reason)
            self._fail_all(f"the engine is out of service: {reason}")

    async def run(self) -> None:
        reassured = time.monotonic()
        while True:
            if not self._decoder.busy and not self._arrivals:
                self._work.clear()
                await self._work.wait()
                await asyncio.sleep(_GATHER_SECONDS)
            async with self._turn:
                produced = await self._step()
            frames: dict[_Outlet, list[Piece]] = defaultdict(list)
            if time.monotonic() - reassured > _REASSURE_SECONDS:
                reassured = time.monotonic()
                frames.update({outlet: [] for outlet in self._outlets.values()})
            for sequence, piece in produced:
                if sequence in self._outlets:
                    frames[self._outlets[sequence]].append(piece)
            for outlet, pieces in frames.items():
                outlet.put_nowait(pieces)

    async def _step(self) -> list[tuple[Sequence, Piece]]:
        arrivals, self._arrivals = self._arrivals, []
        try:
            return await self._on_thread(lambda: self._decoder.step(arrivals))
        except RuntimeError as error:  # out of memory, most often; the requests may fit in a smaller batch
            logger.exception("a forward pass failed")
            self._fail_all(f"the model failed: {describe(error)}")
            return []

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _set_fault(self, fault: str | None) -> None:
        self._fault = fault
        self._changed.set()
        self._changed.clear()

    def _fail_all(self, reason: str) -> None:
        self._decoder.clear()
        self._arrivals = []
        for outlet in set(self._outlets.values()):
            outlet.put_nowait(UnavailableError(reason))

    def _check(self, request: Request) -> None:
        if not request.prompt or not (0 <= request.temperature < math.inf and 0 < request.top_p <= 1):
            raise InputError("a request needs a prompt, a temperature of 0 or more, and a top_p above 0 and up to 1")
        for tokens in [request.prompt, *(draw.tokens for draw in request.draws)]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._facts.vocabulary:
                raise InputError(f"the request holds a token id outside the vocabulary of {self._facts.vocabulary}")
        for draw in request.draws:
            room = (self._facts.context or math.inf) - len(request.prompt) - len(draw.tokens)
            if not 0 < draw.max_new_tokens <= room:
                raise InputError(f"sample {draw.index} asks for {draw.max_new_tokens} tokens, with room for {room}")

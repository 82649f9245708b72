"""The local engine's requests and weights. The model runs on one thread, and this side never blocks on it."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from rollbook.consumers.engines.engine import Request
from rollbook.consumers.engines.local.decoder import Decoder, Sequence
from rollbook.consumers.engines.service import Outlet, Service
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.errors import describe
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Version

T = TypeVar("T")
_GATHER_SECONDS = 0.005  # requests leased together arrive a moment apart, and one prefill for all is cheaper
logger = logging.getLogger(__name__)


class LocalEngine(Service):
    """It serves only while `run` is running."""

    def __init__(self, decoder: Decoder, facts: ModelFacts) -> None:
        super().__init__(facts)
        self._decoder = decoder
        self._thread = ThreadPoolExecutor(1, "model")
        self._turn = asyncio.Lock()
        self._arrivals: list[Sequence] = []
        self._owners: dict[Sequence, Outlet] = {}

    async def install(self, weights: Weights, version: Version) -> None:
        """Serve a copy of these verified weights from the next token on."""
        async with self._turn:
            await self._on_thread(lambda: self._decoder.install(weights, version))
        self.serve(version)

    async def run(self) -> None:
        while True:
            if not self._decoder.busy and not self._arrivals:
                await self._until(lambda: self._arrivals)
                await asyncio.sleep(_GATHER_SECONDS)
            async with self._turn:
                await self._step()

    @contextmanager
    def _running(self, request: Request, outlet: Outlet) -> Iterator[None]:
        prompt = tuple(request.prompt)
        sequences = [Sequence(request, prompt, draw, list(draw.tokens)) for draw in request.draws]
        self._owners.update(dict.fromkeys(sequences, outlet))
        self._arrivals += sequences
        self._notify()
        try:
            yield
        finally:
            for sequence in sequences:
                sequence.done = True
                del self._owners[sequence]

    async def _step(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        try:
            produced = await self._on_thread(lambda: self._decoder.step(arrivals))
        except RuntimeError as error:  # out of memory, most often; the requests may fit in a smaller batch
            logger.exception("a forward pass failed")
            self._decoder.clear()
            self._fail_all(f"the model failed: {describe(error)}")
            return
        for sequence, piece in produced:
            if sequence in self._owners:
                self._owners[sequence].put_nowait(piece)
        self.reassure()

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

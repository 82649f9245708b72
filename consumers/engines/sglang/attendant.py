"""Keeps one SGLang server in service. It gets requests only while it is healthy and holds verified weights.

Whatever goes wrong, the cure is the same: out of service, then admitted again as if nothing were known of it.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext, suppress
from typing import NamedTuple, NoReturn

from rollbook.consumers.engines.sglang import health
from rollbook.consumers.engines.sglang.client import Address, Client, connect, label
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.consumers.engines.sglang.health import HungError
from rollbook.consumers.engines.sglang.launcher import Launched
from rollbook.consumers.engines.sglang.loader import Loader
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.infra.tasks import race
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.config.engines import SglangConfig
from rollbook.schemas.errors import DamagedError, RollbookError, UnavailableError
from rollbook.schemas.records import Version

Turn = Callable[[], AbstractAsyncContextManager[None]]  # held by one engine of a run at a time
_POLL_SECONDS = 5.0
_RETRY_SECONDS = 1.0
_MOST_LAUNCHES = 3  # in a row that never come into service


class Update(NamedTuple):
    route: str
    fetch: float  # seconds
    decode: float
    pause: float


class Attendant:
    def __init__(self, gateway: Gateway, stager: Stager, config: SglangConfig, reporter: Reporter, turn: Turn) -> None:
        self._gateway, self._stager, self._config, self._reporter, self._turn = gateway, stager, config, reporter, turn
        self._thread = ThreadPoolExecutor(1, "staging")  # one, so work that outlives its caller delays the next
        self._versions: Sequence[Version] = ()
        self._published = asyncio.Event()
        self._admissions = 0
        self.last_update: Update | None = None

    async def listen(self, queue: Queue) -> NoReturn:
        """Run it beside `attach` or `launch`."""
        self._reporter.say("waiting for weights")
        while True:
            if versions := await queue.versions(self._versions[-1].id if self._versions else -1, _POLL_SECONDS):
                self._versions = versions
                self._published.set()

    async def attach(self, address: Address) -> NoReturn:
        async with connect(address) as client:
            while True:
                try:
                    await health.check_model(client, self._stager.mirror.folder)
                    await self._keep(client, loaded=False)
                except UnavailableError as error:
                    self._suspend(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def launch(self, start: Callable[[str], AbstractContextManager[Launched]]) -> NoReturn:
        """`start` launches a server on the mirror, given the label of its weights."""
        failures = 0
        while True:
            admissions = self._admissions
            with start(label(await self._stage())) as server:
                self._gateway.withdraw()
                self._reporter.say("starting SGLang")
                try:
                    await race(health.until_exit(server), self._boot(server.address))
                except UnavailableError as error:
                    self._suspend(error)
                    failures = failures + 1 if admissions == self._admissions else 0
                    if not self._admissions or failures >= _MOST_LAUNCHES:
                        raise RollbookError(f"SGLang did not start: {error}") from None

    async def _boot(self, address: Address) -> NoReturn:
        async with connect(address) as client:
            await health.until_ready(client, self._config.load_seconds)
            await self._keep(client, loaded=True)

    async def _keep(self, client: Client, *, loaded: bool) -> NoReturn:
        """Raises once the server hangs or cannot be admitted."""
        while True:
            loader = await self._admit(client, loaded=loaded)
            try:
                await race(self._follow(loader), health.watch(client, self._gateway, self._config, self._say))
            except HungError:
                raise
            except UnavailableError as error:
                self._suspend(error)
            loaded = False
            await asyncio.sleep(_RETRY_SECONDS)

    async def _admit(self, client: Client, *, loaded: bool) -> Loader:
        if not loaded:
            await self._stage()
        gateway, loader = self._gateway, Loader(client, self._stager, self._config)
        gateway.client, gateway.broken = client, None
        gateway.experts = bool((await client.get("server_info")).get("enable_return_routed_experts"))
        async with gateway.held(self._config.hang_seconds):
            await loader.take_over(loaded=loaded)
            self._stager.begin(loader.mappings)
            if (version := await self._stage()) != loader.version:
                await loader.update()
            await health.revive(client)
            gateway.serve(version)
        self._stager.begin(loader.mappings)
        self._admissions += 1
        self._say()
        return loader

    async def _follow(self, loader: Loader) -> NoReturn:
        while True:
            while self._versions[-1] == loader.version:
                self._published.clear()
                await self._published.wait()
            start = time.perf_counter()
            version = await self._stage()
            staging, decode = time.perf_counter() - start, self._stager.decode_seconds
            async with self._turn() if self._gateway.busy else nullcontext():  # an idle engine stops nothing
                start = time.perf_counter()
                async with self._gateway.held(self._config.hang_seconds):
                    route = await loader.update()
                    self._gateway.serve(version)
                self.last_update = Update(route, staging - decode, decode, time.perf_counter() - start)
            self._stager.begin(loader.mappings)
            self._say()

    async def _stage(self) -> Version:
        """Bring the mirror to the newest version. While that cannot be done, the engine is out of service."""
        while True:
            versions = self._versions
            self._published.clear()
            try:
                if versions:
                    await asyncio.wrap_future(self._thread.submit(self._stager.advance, versions))
                    return versions[-1]
            except DamagedError as error:
                self._suspend(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._published.wait()

    def _suspend(self, error: RollbookError) -> None:
        self._gateway.suspend(str(error))
        self._say()

    def _say(self) -> None:
        version, update = self._gateway.version, self.last_update
        if self._gateway.fault or not version:
            self._reporter.say("out of service", self._gateway.fault)
        else:
            how = f"; last updated {update.route}, in a pause of {update.pause:.3f} s" if update else ""
            self._reporter.say(f"serving version {version.id}, hash {version.hash}{how}", version=version.id)

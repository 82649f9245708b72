"""Puts the mirror's weights into one SGLang server: in place where that is exact, and otherwise from disk.

The caller sees to it that the server has no requests. After any failure, what the server holds is unknown.
"""

import logging
from contextlib import suppress
from typing import Any

from rollbook.consumers.engines.sglang.client import Client, RefusedError, label
from rollbook.consumers.engines.sglang.mapping import RankMapping
from rollbook.consumers.engines.sglang.protocol import HANDLER
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.schemas.config.engines import SglangConfig
from rollbook.schemas.records import Version

logger = logging.getLogger(__name__)


class Loader:
    def __init__(self, client: Client, stager: Stager, config: SglangConfig) -> None:
        self._client, self._stager, self._config = client, stager, config
        self.mappings: list[RankMapping] = []  # none if the server cannot be updated in place
        self.version: Version | None = None

    async def take_over(self, *, loaded: bool) -> None:
        """Start from a server in any state or, if `loaded`, from one that has just been launched on the mirror."""
        if not loaded:
            await self._client.command("continue_generation", {"torch_empty_cache": False})
            with suppress(RefusedError):  # unless an updater was killed, there is none to end
                await self._client.command("end_weight_update")
            await self._reload()
        self.mappings = []
        if self._config.in_place:
            try:
                self.mappings = await self._learn()
            except (RefusedError, ValueError) as error:
                logger.warning("updates will reload from disk, since they cannot be made in place: %s", error)
                if "no weight-update handler" not in str(error):  # the loader ran, and may have written something
                    await self._reload()
        await self._confirm(self._stager.version)

    async def update(self) -> str:
        """Returns how it was done."""
        await self._confirm(self.version)
        if plan := self._stager.plan:
            whole = [sorted(names) for names in plan.whole]
            await self._plugin({"action": "patch", "patches": plan.patches, "whole": whole})
        else:
            await self._reload()
        self.version = self._stager.version
        return "in place" if plan else "from disk"

    async def _confirm(self, version: Version | None) -> None:
        assert version
        await self._client.expect(version)
        self.version = version

    async def _reload(self) -> None:
        body = {"model_path": str(self._stager.mirror.folder), "weight_version": self._label()}
        await self._client.command("update_weights_from_disk", body, self._config.load_seconds)

    async def _learn(self) -> list[RankMapping]:
        self._stager.begin(())
        await self._plugin({"action": "learn"})
        paths = sorted(self._stager.folder.glob("*.mapping"), key=lambda path: int(path.stem))
        return [RankMapping(path.read_bytes()) for path in paths]

    async def _plugin(self, payload: dict[str, Any]) -> None:
        payload |= {"model": str(self._stager.mirror.folder), "staging": str(self._stager.folder)}
        body = {"handler": HANDLER, "payload": payload, "weight_version": self._label(), "flush_cache": False}
        seconds = self._config.load_seconds if payload["action"] == "learn" else self._config.hang_seconds
        await self._client.command("begin_weight_update", {}, seconds)
        try:
            await self._client.command("plugin_weight_update", body, seconds)
        except RefusedError:
            await self._client.command("end_weight_update", {}, seconds)
            raise
        await self._client.command("end_weight_update", {}, seconds)

    def _label(self) -> str:
        assert self._stager.version
        return label(self._stager.version)

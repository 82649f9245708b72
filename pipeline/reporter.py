"""Tells the coordinator what a role is doing, without making the role wait."""

import asyncio
import logging
import os
import socket
from contextlib import suppress

from msgspec.structs import replace

from rollbook.pipeline.queue import Queue
from rollbook.schemas.errors import UnavailableError, redacted
from rollbook.schemas.records import Address, Report

_REPEAT_SECONDS = 2.0  # a restarted coordinator has forgotten all reports
logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, role: str) -> None:
        self.report = Report(role, socket.gethostname(), os.getpid(), "starting")
        self._changed = asyncio.Event()

    def offer(self, address: Address) -> None:
        """Join the run's pool of engines."""
        self.report = replace(self.report, address=address)
        self._changed.set()

    def say(self, doing: str, error: str | None = None, version: int | None = None) -> None:
        report = replace(self.report, doing=doing, error=error and redacted(error), version=version)
        if report != self.report:
            logger.log(logging.WARNING if error else logging.INFO, "%s", f"{doing}: {error}" if error else doing)
            self.report = report
            self._changed.set()

    async def run(self, queue: Queue) -> None:
        while True:
            self._changed.clear()
            with suppress(UnavailableError):  # the role's own calls decide when to give up
                await queue.report(self.report)
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_SECONDS):
                    await self._changed.wait()

"""Tells the coordinator what a role is doing, without making the role wait."""

import asyncio
import logging
import os
from contextlib import suppress

from rollbook.pipeline.queue import Queue
from rollbook.schemas.records import Report

_REPEAT_SECONDS = 2.0  # a restarted coordinator has forgotten all reports
logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, role: str) -> None:
        self.report = Report(role, os.getpid(), "starting")
        self._changed = asyncio.Event()

    def say(self, doing: str, error: str | None = None) -> None:
        report = Report(self.report.role, self.report.pid, doing, error)
        if report != self.report:
            logger.log(logging.WARNING if error else logging.INFO, "%s", f"{doing}: {error}" if error else doing)
            self.report = report
            self._changed.set()

    async def run(self, queue: Queue) -> None:
        while True:
            self._changed.clear()
            await queue.report(self.report)
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_SECONDS):
                    await self._changed.wait()

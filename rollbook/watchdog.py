"""Ends a run that is alive but gets nowhere."""

import time

from rollbook.pipeline.status import filter_reasons
from rollbook.schemas.config.queue import SupervisorConfig
from rollbook.schemas.errors import RollbookError
from rollbook.schemas.records import Status


class Watchdog:
    def __init__(self, config: SupervisorConfig, status: Status) -> None:
        self._config = config
        self._accepted, self._failed = status.accepted, status.failed
        self._seen: object = None
        self._since = time.monotonic()

    def check(self, status: Status) -> None:
        if status.stage == "selection" and status.selection.spent:
            raise RollbookError(
                f"{status.selection.filtered} groups were filtered without filling the batch of step {status.step + 1} "
                f"({filter_reasons(status.selection)}). Change the filters or the prompts, or raise queue.max_filtered"
            )
        if status.accepted > self._accepted:
            self._accepted, self._failed = status.accepted, status.failed
        if status.last_dead and status.failed - self._failed >= self._config.max_dead_in_a_row:
            raise RollbookError(
                f"{status.failed - self._failed} tasks in a row have died, the last because {status.last_dead.reason}. "
                "Once that is mended, `rollbook retry` gives them new attempts"
            )
        seen = (status.step, status.accepted, [report.doing for report in status.roles if report.role == "trainer"])
        if seen != self._seen or status.stage == "prompts":
            self._seen, self._since = seen, time.monotonic()
        if time.monotonic() - self._since > self._config.stall_seconds:
            raise RollbookError(f"the run has waited {self._config.stall_seconds:g} s for {status.waiting_for}")

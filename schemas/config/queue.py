"""The queue's limits, and when a run gives up."""

from rollbook.schemas.config.values import Count, Natural, Seconds, Section
from rollbook.schemas.records import Policy

_POLICY = Policy()


class QueueConfig(Section, frozen=True):
    max_attempts: Count = _POLICY.max_attempts
    max_pending: Count = _POLICY.max_pending
    max_filtered: Count | None = None
    lease_seconds: Seconds = _POLICY.lease_seconds
    progress_seconds: Seconds = _POLICY.progress_seconds
    reconnect_seconds: Seconds = 120.0

    def filter_budget(self, groups: int) -> int:
        """The floor keeps a small batch from using up its budget by chance."""
        return self.max_filtered or max(256, 32 * groups)


class SupervisorConfig(Section, frozen=True):
    max_restarts: Natural = 20
    max_dead_in_a_row: Count = 32
    stall_seconds: Seconds = 3600.0
    stop_seconds: Seconds = 30.0
    silence_seconds: Seconds = 60.0

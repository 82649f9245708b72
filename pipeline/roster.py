"""What the roles have lately said of themselves, and the last thing that went wrong. None of it is durable."""

from collections.abc import Callable

from rollbook.schemas.records import LastError, Report

_REPORT_SECONDS = 10.0  # a role that has been silent for longer has left


class Roster:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._reports: dict[str, tuple[Report, float]] = {}
        self._error: tuple[str, str, float] | None = None

    def hear(self, report: Report) -> None:
        before = self._reports.get(report.role)
        if report.error and not (before and before[0].error == report.error):
            self.note_error(report.role, report.error)
        self._reports[report.role] = (report, self._clock())

    def note_error(self, source: str, text: str) -> None:
        self._error = (source, text, self._clock())

    def reports(self) -> list[Report]:
        now = self._clock()
        self._reports = {role: heard for role, heard in self._reports.items() if now - heard[1] < _REPORT_SECONDS}
        return [report for report, _ in self._reports.values()]

    def last_error(self) -> LastError | None:
        return LastError(*self._error[:2], round(self._clock() - self._error[2], 1)) if self._error else None

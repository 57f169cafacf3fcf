"""``max_aborts``: counts the episodes in a row that went wrong. The caller holds the lifecycle's lock."""

from __future__ import annotations

from ..errors import EnvClosedError, LinkError, LinkLostError
from .reports import EpisodeReport, Outcome

_NOT_THE_DEVICES_FAULT = (LinkError, LinkLostError, EnvClosedError, KeyboardInterrupt, SystemExit)


class Breaker:
    def __init__(self, max_aborts: int | None) -> None:
        self.max_aborts = max_aborts
        self.in_a_row = 0

    def trips_at(self, report: EpisodeReport) -> bool:
        """Count a closed episode. An eviction, a lost connection or a shutdown leaves the count as it is."""
        if report.outcome is Outcome.ENDED:
            self.in_a_row = 0
        elif report.outcome is not Outcome.EVICTED and not isinstance(report.error, _NOT_THE_DEVICES_FAULT):
            self.in_a_row += 1
            return self.in_a_row == self.max_aborts
        return False

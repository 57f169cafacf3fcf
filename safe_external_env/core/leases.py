"""How long each open episode may stay idle. The caller holds the lifecycle's lock."""

from __future__ import annotations

import math
from collections import OrderedDict

from .records import Record


class Leases:
    """An episode that waits for the policy has no lease, and so cannot expire."""

    def __init__(self, idle_timeout: float | None) -> None:
        self.length = math.inf if idle_timeout is None else idle_timeout
        self.idle: OrderedDict[Record, None] = OrderedDict()  # Longest idle first.

    @property
    def idlest(self) -> Record | None:
        return next(iter(self.idle), None)

    def renew(self, record: Record, now: float) -> None:
        record.touched = now
        self.idle[record] = None
        self.idle.move_to_end(record)

    def expired(self, record: Record, now: float) -> bool:
        return record.touched + self.length <= now and record in self.idle

    def next_expiry(self, now: float) -> float:
        """No lease ends sooner, not even one that has yet to begin."""
        idlest = self.idlest
        return (idlest.touched if idlest else now) + self.length

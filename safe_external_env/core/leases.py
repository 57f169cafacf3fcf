"""How long each open episode may stay idle. The caller holds the lifecycle's lock."""

from __future__ import annotations

import math
from collections import OrderedDict

from .episode_state import Record


class Leases:
    """Each call of the driver's gives its episode a new lease of ``idle_timeout``. When that ends, it is reaped."""

    def __init__(self, idle_timeout: float | None) -> None:
        self.length = math.inf if idle_timeout is None else idle_timeout
        self.idle: OrderedDict[Record, None] = OrderedDict()  # Those that have a lease, longest idle first.

    @property
    def idlest(self) -> Record | None:
        return next(iter(self.idle), None)

    def renew(self, record: Record, now: float) -> None:
        record.last_call = now
        self.idle[record] = None
        self.idle.move_to_end(record)

    def suspend(self, record: Record) -> None:
        """The driver is waiting for the policy. However long the learner takes, that must not get it reaped."""
        self.idle.pop(record, None)

    def expired(self, record: Record, now: float) -> bool:
        return record.last_call + self.length <= now and record in self.idle

    def next_expiry(self, now: float) -> float:
        """No lease ends sooner, not even one that has yet to begin."""
        idlest = self.idlest
        return (idlest.last_call if idlest else now) + self.length

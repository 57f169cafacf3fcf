"""How long each open episode may stay idle. The caller holds the lifecycle's lock."""

from __future__ import annotations

import math
from collections import OrderedDict

from .episode_state import EpisodeState


class Leases:
    """Each call of the driver's gives its episode a new lease of ``idle_timeout``. When that ends, it is reaped."""

    def __init__(self, idle_timeout: float | None) -> None:
        self.length = math.inf if idle_timeout is None else idle_timeout
        self.idle: OrderedDict[EpisodeState, None] = OrderedDict()  # Those that have a lease, longest idle first.

    @property
    def idlest(self) -> EpisodeState | None:
        return next(iter(self.idle), None)

    def renew(self, episode: EpisodeState, now: float) -> None:
        episode.last_call = now
        self.idle[episode] = None
        self.idle.move_to_end(episode)

    def suspend(self, episode: EpisodeState) -> None:
        """The driver is waiting for the policy. However long the learner takes, that must not get it reaped."""
        self.idle.pop(episode, None)

    def expired(self, episode: EpisodeState, now: float) -> bool:
        return episode.last_call + self.length <= now and episode in self.idle

    def next_expiry(self, now: float) -> float:
        """No lease ends sooner, not even one that has yet to begin."""
        idlest = self.idlest
        return (idlest.last_call if idlest else now) + self.length

"""What is remembered of closed episodes, within bounds. The caller holds the lifecycle's lock."""

from __future__ import annotations

from collections import Counter, OrderedDict

from ..errors import EpisodeClosedError
from . import messages
from .records import Record, weigh
from .reports import TAKEN_AWAY, Outcome

MAX_REMEMBERED_IDS = 10_000
MAX_REMEMBERED_BYTES = 8_000_000
MAX_LEAK_SITES = 100


class History:
    def __init__(self) -> None:
        self.closed: OrderedDict[str, tuple[Outcome, str, float]] = OrderedDict()
        self.leaks: Counter[str] = Counter()  # Reaped and evicted episodes, by the line that started them.
        self._bytes = 0

    def add(self, record: Record, outcome: Outcome, now: float) -> None:
        if outcome in TAKEN_AWAY and (record.started_at in self.leaks or len(self.leaks) < MAX_LEAK_SITES):
            self.leaks[record.started_at] += 1
        self._bytes += weigh(record.episode_id) + len(record.reason)
        self.closed[record.episode_id] = (outcome, record.reason, now)
        while len(self.closed) > MAX_REMEMBERED_IDS or (self._bytes > MAX_REMEMBERED_BYTES and len(self.closed) > 1):
            episode_id, (_, reason, _) = self.closed.popitem(last=False)
            self._bytes -= weigh(episode_id) + len(reason)

    def error(self, episode_id: str, now: float) -> EpisodeClosedError:
        try:
            outcome, reason, when = self.closed[episode_id]
        except (KeyError, TypeError):
            return EpisodeClosedError(messages.not_found(episode_id))
        return EpisodeClosedError(messages.already_closed(episode_id, outcome, reason, now - when))

"""What is remembered of closed episodes, within bounds. The caller holds the lifecycle's lock."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import NamedTuple

from ..errors import EpisodeClosedError, LinkError
from . import messages
from .episode_state import Ending, weigh
from .reports import LEAK_OUTCOMES, Outcome

MAX_REMEMBERED_IDS = 10_000
MAX_REMEMBERED_BYTES = 8_000_000
MAX_LEAK_SITES = 100


class _Closed(NamedTuple):
    """Less than an ``Ending``, whose error would keep its traceback, and all the frames in it, alive."""

    outcome: Outcome
    reason: str
    at: float
    link_lost: bool

    @staticmethod
    def of(ending: Ending) -> _Closed:
        return _Closed(ending.report.outcome, ending.reason, ending.at, isinstance(ending.report.error, LinkError))

    def error(self, episode_id: str, now: float) -> EpisodeClosedError:
        return messages.already_closed(episode_id, self.outcome, self.reason, now - self.at, self.link_lost)


class History:
    def __init__(self) -> None:
        self.closed: OrderedDict[str, _Closed] = OrderedDict()
        self.leaks: Counter[str] = Counter()  # Reaped and evicted episodes, by the line that started them.
        self._bytes = 0

    def add(self, ending: Ending) -> None:
        report = ending.report
        if report.outcome in LEAK_OUTCOMES and (report.started_at in self.leaks or len(self.leaks) < MAX_LEAK_SITES):
            self.leaks[report.started_at] += 1
        self._bytes += weigh(report.episode_id) + len(ending.reason)
        self.closed[report.episode_id] = _Closed.of(ending)
        while len(self.closed) > MAX_REMEMBERED_IDS or (self._bytes > MAX_REMEMBERED_BYTES and len(self.closed) > 1):
            episode_id, oldest = self.closed.popitem(last=False)
            self._bytes -= weigh(episode_id) + len(oldest.reason)

    def error(self, episode_id: str, now: float) -> EpisodeClosedError:
        """For a call with an id that is not open."""
        try:
            closed = self.closed[episode_id]
        except (KeyError, TypeError):  # The second is for an id that has no hash, such as a list.
            return messages.not_found(episode_id)
        return closed.error(episode_id, now)


def closed_error(ending: Ending, now: float) -> EpisodeClosedError:
    """For a call that was waiting when its episode closed. The history may have forgotten that since."""
    error = _Closed.of(ending).error(ending.report.episode_id, now)
    error.__cause__ = ending.report.error
    return error

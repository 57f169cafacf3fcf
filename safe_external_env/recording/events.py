"""What the driver's threads hand to the writer's thread."""

from __future__ import annotations

import threading
import time
from typing import Any

from ..core.clock import Clock
from ..core.turns import AgentId


class LiveEpisode:
    """An episode that is being recorded.

    Attributes:
        facts: What every message about it on the episodes' channel says.
        steps: The actions so far. The listener counts them.
        late_actions: The fallbacks so far. The listener counts them.
        queued: Something of it has been handed to the writer.
        key: Its number in the files, since an id may come back. The writer sets it.
        written: A file has its facts. The writer sets it.
    """

    def __init__(self, facts: dict[str, Any], now: float, clock: Clock) -> None:
        # The wall clock is read once for each episode, so setting it does not disturb the times within one.
        # The thread may have been held up since ``now``. Without the correction, this episode would overlap the next.
        self._began = time.time_ns() - round((clock.now() - now) * 1e9)
        self._began_on_clock = now
        self.facts = {**facts, "began": self._began}
        self.steps = 0
        self.late_actions = 0
        self.queued = False
        self.key: int | None = None
        self.written = False
        self.losses = Losses()

    def age(self, now: float) -> float:
        return now - self._began_on_clock

    def timestamp(self, now: float) -> int:
        """A time of the env's clock, as nanoseconds since 1970."""
        return self._began + round((now - self._began_on_clock) * 1e9)


class Losses:
    """The steps of one episode of which some part was not written. Any thread may call it.

    Attributes:
        ranges: The first and last number of each run of such steps, in order. It is replaced, and never edited.
    """

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        self._counted = 0
        self._lock = threading.RLock()

    def __contains__(self, number: int) -> bool:
        return any(first <= number <= last for first, last in reversed(self.ranges))

    def add(self, number: int) -> None:
        with self._lock:
            if number in self:
                return
            first = last = number
            others = []
            for other in self.ranges:
                if other[1] == number - 1:
                    first = other[0]
                elif other[0] == number + 1:
                    last = other[1]
                else:
                    others.append(other)
            self.ranges = sorted([*others, (first, last)])

    def take_uncounted(self, steps: int) -> int:
        """How many of the first ``steps`` are lost and were not in an earlier result.

        An observation whose action has not come yet is no step, and it may never become one.
        """
        with self._lock:
            lost = sum(max(0, min(last + 1, steps) - max(first, 0)) for first, last in self.ranges)
            uncounted = max(0, lost - self._counted)
            self._counted += uncounted
            return uncounted


class StepPart:
    """What one call adds to one agent's step, as the fields of a message. ``size`` is about the memory it takes."""

    __slots__ = ("agent_id", "episode", "fields", "now", "number", "size")

    def __init__(
        self, episode: LiveEpisode, number: int, agent_id: AgentId, now: float, fields: dict[str, Any], size: int
    ) -> None:
        self.episode = episode
        self.number = number
        self.agent_id = agent_id
        self.now = now
        self.fields = fields
        self.size = size


class Boundary:
    """The start of an episode or, if it has the fields of an ``ending``, its close."""

    size = 2000

    def __init__(self, episode: LiveEpisode, now: float, ending: dict[str, Any] | None = None) -> None:
        self.episode = episode
        self.now = now
        self.ending = ending

"""What keeps episodes from starting, and the starts that wait for it to end. The caller holds the lifecycle's lock."""

from __future__ import annotations

from .episode_state import EpisodeState
from .waiting import Waker

OWN_PAUSE = "env"  # The source of a pause by the env's ``pause()`` or ``max_aborts``.


class Pauses:
    """Both a pause and a hold make starts wait.

    A pause is for people: it has a reason, and a start can time out in it. A hold is the library's own, as during an
    update of the learner: users are not told of it, and a start's timeout stands still meanwhile. Each has a source,
    so that whoever lifts one does not lift another's.
    """

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # By source.
        self.holds: set[str] = set()
        self.waiting: dict[EpisodeState, Waker] = {}
        self._held_since = 0.0
        self._held_before = 0.0  # The length of all earlier holds.

    def reason_for(self, episode: EpisodeState) -> str | None:
        """Why this start is paused, or None if it is not."""
        if episode.pause_reason is not None:
            return episode.pause_reason()
        return "; ".join(self.reasons.values()) if self.reasons else None

    def hold(self, source: str, held: bool, now: float) -> None:
        self._held_before, self._held_since = now - self.unheld_time(now), now
        if held:
            self.holds.add(source)
        else:
            self.holds.discard(source)

    def unheld_time(self, now: float) -> float:
        """The clock by which a start times out. It stands still during a hold."""
        return (self._held_since if self.holds else now) - self._held_before

    def wake_all(self) -> None:
        for waker in self.waiting.values():
            waker()

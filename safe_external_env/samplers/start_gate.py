"""Keeps the next episode from beginning, and its motor from running, just before the sampler leaves for an update."""

from __future__ import annotations

from ..core.episode_state import ByAgent, EpisodeState
from ..core.listeners import Listener
from .interface import EnvHandle


class StartGate(Listener):
    """Holds starts from the end of the only open episode until the sampler has read that end and asks for more steps.

    The hold must begin inside ``end_episode``, since the driver's next start comes before the sampler has woken.

    Nothing is held while another episode is open. Its driver may be the very thread that is starting one, and then it
    would be reaped as idle during a long update. A busy server would also tell every client of every hold.
    """

    def __init__(self, handle: EnvHandle) -> None:
        self._lifecycle = handle.lifecycle
        self._wanted = False
        self._listening = False
        self._holding = False

    def set_wanted(self, wanted: bool) -> None:
        self._wanted = wanted
        if wanted and not self._listening:  # Not before, since a listener adds to the cost of every step.
            self._listening = True
            self._lifecycle.listen(self)

    def closed(self, episode: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        # With no step left to read, nothing would wake the sampler to let starts through.
        if self._wanted and not self._lifecycle.open and self._lifecycle.step_queue.unread:
            self._holding = True
            self._lifecycle.hold_starts(True)

    def wants_more(self) -> None:
        """Call it before each wait for steps."""
        if not self._holding:
            return
        with self._lifecycle.lock:
            if not (self._wanted and self._lifecycle.step_queue.unread):  # Unread steps may yet complete the batch.
                self._lifecycle.hold_starts(False)
                self._holding = False

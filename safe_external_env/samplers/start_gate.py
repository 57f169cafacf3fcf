"""Keeps the next episode from beginning, and its motor from running, just before the sampler leaves for an update."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.episode_state import ByAgent, EpisodeState, Step
from ..core.listeners import Listener
from .interface import EnvHandle


class StartGate(Listener):
    """Holds starts from an episode's end until the sampler has read that end and asks for more steps.

    The hold must begin inside ``end_episode``, since the driver's next start comes before the sampler has woken.
    """

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._wanted = False
        self._listening = False
        self._has_read_an_end = False

    def set_wanted(self, wanted: bool) -> None:
        self._wanted = wanted
        if wanted and not self._listening:  # Not before, since a listener adds to the cost of every step.
            self._listening = True
            self._handle.lifecycle.listen(self)

    def closed(self, episode: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        # An episode with no action leaves no last step, so nothing would wake the sampler to let starts through.
        if self._wanted and episode.report is not None and episode.report.steps:
            self._handle.lifecycle.hold_starts(True)

    def note(self, steps: Sequence[Step]) -> None:
        """The sampler has taken these."""
        if self._listening and any(step.last for step in steps):
            self._has_read_an_end = True

    def wants_more(self) -> None:
        """The sampler is about to wait for steps."""
        if self._has_read_an_end:
            self.open()

    def open(self) -> None:
        self._has_read_an_end = False
        if self._listening:
            self._handle.lifecycle.hold_starts(False)

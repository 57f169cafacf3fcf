"""What the lifecycle keeps for an episode, and what it hands to a sampler."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from .clock import Signal
from .ledger import AgentId, Ledger, Turn
from .reports import EpisodeReport, OpenEpisode


class Record:
    """One episode. Samplers key their state by the record, because an id may come back."""

    __slots__ = (
        "began",
        "episode_id",
        "hook_started",
        "ledger",
        "pending",
        "reason",
        "report",
        "started_at",
        "steps",
        "thread",
        "touched",
        "training_enabled",
    )

    def __init__(self, episode_id: str, training_enabled: bool, started_at: str) -> None:
        self.episode_id = episode_id
        self.training_enabled = training_enabled
        self.started_at = started_at
        self.thread = threading.current_thread().name
        self.began = self.touched = 0.0
        self.steps = 0
        self.ledger = Ledger()
        self.pending: Step | None = None  # The step for which a caller is blocked.
        self.report: EpisodeReport | None = None  # Set when the episode closes.
        self.reason = ""
        self.hook_started = False

    def describe(self, now: float) -> OpenEpisode:
        idle = 0.0 if self.pending else now - self.touched
        return OpenEpisode(self.episode_id, now - self.began, idle, self.steps, self.thread, self.started_at)


class Request:
    """One blocked call, which waits for one step in each of its episodes."""

    __slots__ = ("signal", "steps", "unanswered")

    def __init__(self) -> None:
        self.signal = Signal()
        self.steps: list[Step] = []
        self.unanswered = 0


class Step:
    """The turns of one call. A sampler must answer every step that is not ``last``."""

    __slots__ = ("actions", "episode", "first", "last", "logged", "request", "turns")

    def __init__(
        self, episode: Record, turns: dict[AgentId, Turn], logged: Mapping[AgentId, Any] | None = None
    ) -> None:
        self.episode = episode
        self.turns = turns
        self.logged = logged  # The driver's own actions, from ``log_action``.
        self.first = episode.steps == 0
        self.last = False
        self.request: Request | None = None  # None once nobody waits for the answer.
        self.actions: dict[AgentId, Any] = {}

    @property
    def terminated(self) -> bool:
        """Whether the episode as a whole terminated here. A last step that did not is truncated."""
        return self.last and all(turn.terminated for turn in self.turns.values())

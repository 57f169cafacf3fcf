"""What the lifecycle keeps for an episode, and what it hands to a sampler."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from numpy import ndarray

from .reports import EpisodeReport, OpenEpisode
from .turns import AgentId, Ledger, Turn

if TYPE_CHECKING:
    from .get_action import Ask

ByAgent = Mapping[AgentId, Any]
Chooser = Literal["policy", "driver"]


class Record:
    """One episode. Samplers key their state by the record, because an id may come back.

    A sampler reads the constructor's arguments, ``index`` and ``report``, and may write ``memory``.
    """

    __slots__ = (
        "answered",
        "applied",
        "began",
        "episode_id",
        "explore",
        "given",
        "hook_started",
        "index",
        "late_run",
        "late_since",
        "ledger",
        "loop",
        "memory",
        "pending",
        "raises",
        "read",
        "reason",
        "report",
        "request",
        "started_at",
        "steps",
        "thread",
        "touched",
        "training_enabled",
    )

    def __init__(self, episode_id: str, training_enabled: bool, started_at: str, explore: bool = True) -> None:
        self.episode_id = episode_id
        self.training_enabled = training_enabled
        self.started_at = started_at
        self.explore = explore
        self.index = -1  # From its first taken step to its last: small, and unique among such episodes.
        self.memory: Any = None  # The policy's, for recurrent state.
        self.report: EpisodeReport | None = None  # Set when the episode closes.

        self.thread = threading.current_thread().name
        self.loop: Any = None  # The asyncio loop that started it.
        self.began = self.touched = 0.0
        self.ledger = Ledger()
        self.steps = self.read = self.answered = 0  # How many were made, taken, and decided.
        self.pending: Step | None = None  # The step for which ``request`` waits.
        self.request: Ask | None = None
        self.given: ByAgent | None = None  # The last actions, as the driver got or logged them.
        self.applied: ByAgent | None = None  # What took their place.
        self.late_run, self.late_since = 0, 0.0  # The present run of fallbacks.
        self.reason = ""
        self.raises = False  # A call that is waiting when it is aborted raises the very error that aborted it.
        self.hook_started = False

    def describe(self, now: float) -> OpenEpisode:
        idle = 0.0 if self.pending else now - self.touched
        return OpenEpisode(self.episode_id, now - self.began, idle, self.steps, self.thread, self.started_at)


class Step(NamedTuple):
    """The turns of one call. All actions are members of the env's space.

    Attributes:
        number: Its place in the episode, from 0.
        actions: None if the sampler is to choose them.
        chooser: Who chose ``actions``.
        decisions: What a snapshot computed for them, by agent. The core does not look inside.
        applied: Actions that took the place of the previous step's, through ``log_applied`` or a fallback.
        late: The previous step's actions came too late, and the driver got its fallback.
    """

    episode: Record
    turns: dict[AgentId, Turn]
    number: int
    last: bool = False
    actions: ByAgent | None = None
    chooser: Chooser | None = None
    decisions: ByAgent | None = None
    applied: ByAgent | None = None
    late: bool = False

    @property
    def first(self) -> bool:
        return self.number == 0

    @property
    def terminated(self) -> bool:
        """Whether the episode as a whole terminated here. A last step that did not is truncated."""
        return self.last and all(turn.terminated for turn in self.turns.values())

    @property
    def needs_answer(self) -> bool:
        """A step with the driver's actions needs one too: it says that the policy has seen the step."""
        return not self.last and self.decisions is None

    @property
    def nbytes(self) -> int:
        total = 0
        for turn in self.turns.values():
            observation = turn.observation
            total += observation.nbytes if type(observation) is ndarray else weigh(observation)
            if turn.info:
                total += weigh(turn.info)
        return total


Step.__hash__ = object.__hash__  # type: ignore[method-assign]  # Equal values make no two steps one.


def weigh(value: Any, depth: int = 6) -> int:
    """Roughly the bytes that ``value`` keeps alive. It runs under the lock on users' objects, so it never raises."""
    try:
        size = getattr(value, "nbytes", None)
        if type(size) is int:
            return size
        if depth and isinstance(value, (dict, list, tuple)):
            parts = value.values() if isinstance(value, dict) else value
            return sys.getsizeof(value) + sum(weigh(part, depth - 1) for part in parts)
        return sys.getsizeof(value)
    except Exception:
        return object.__sizeof__(value)

"""Frozen views of the lifecycle, for users."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Outcome(str, enum.Enum):
    """How an episode closed. Each member equals its string, and prints as it.

    The driver has *ended* it; or it was *reaped* after ``idle_timeout``, or *evicted* by a start that took its slot.
    Every other close, as by an error, a late action or the env's own close, has *aborted* it.
    """

    ENDED = "ended"
    ABORTED = "aborted"
    REAPED = "reaped"
    EVICTED = "evicted"

    def __str__(self) -> str:
        return str(self.value)


LEAK_OUTCOMES = (Outcome.REAPED, Outcome.EVICTED)  # The driver had left the episode open.


@dataclass(frozen=True)
class EpisodeReport:
    """What ``on_episode_closed`` is told.

    Attributes:
        steps: The calls that were given an action, or logged one.
        total_reward: All that was logged, summed over the agents.
        duration: Seconds from the start to the close.
        error: The exception that aborted the episode, if one did. After SIGTERM and the like, it names the signal.
        started_at: The ``file:line`` of the user's code that started it.
    """

    episode_id: str
    outcome: Outcome
    steps: int
    total_reward: float
    duration: float
    error: BaseException | None
    started_at: str


@dataclass(frozen=True)
class EpisodeStats:
    """Counts at one instant. ``started == open + ended + aborted + reaped + evicted`` always holds.

    Attributes:
        ended, aborted, reaped, evicted: Episodes that have closed, by their ``Outcome``.
        rejected: Starts that were refused with ``TooManyEpisodesError``.
        waiting: Starts that are waiting for a slot, or for the end of a pause. A server does not count those that a
            paused rig holds back itself.
        unread_steps: Steps that the sampler has not read yet.
        late_actions: Calls that returned their fallback.
        lost_steps: Steps that a broken connection did not carry. The server's count is exact once the client is back.
            The client's also has the steps that may have arrived, but were never confirmed.
        unrecorded_steps: Steps that are missing from the recording, as when its disk was slow or full.
        paused: Whether the env as a whole is paused.
    """

    started: int
    open: int
    ended: int
    aborted: int
    reaped: int
    evicted: int
    rejected: int
    waiting: int
    unread_steps: int
    late_actions: int = 0
    lost_steps: int = 0
    unrecorded_steps: int = 0
    paused: bool = False


@dataclass(frozen=True)
class OpenEpisode:
    """One holder of a slot.

    Attributes:
        age: Seconds since the start.
        idle: Seconds since the last call returned; 0 while the episode waits for the policy.
        thread: The name of the thread that started it.
        started_at: The ``file:line`` of the user's code that started it.
    """

    episode_id: str
    age: float
    idle: float
    steps: int
    thread: str
    started_at: str

    def __str__(self) -> str:
        return (
            f"{self.episode_id!r}: age {self.age:.1f} s, idle {self.idle:.1f} s, {self.steps} steps, "
            f"started by thread {self.thread!r} at {self.started_at}"
        )

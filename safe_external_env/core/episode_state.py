"""What the core keeps for one episode (an ``EpisodeState``), and what it hands to a sampler (a ``Step``)."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Mapping
from typing import Any, Callable, Literal, NamedTuple, Protocol

import numpy as np

from .reports import EpisodeReport, OpenEpisode, Outcome
from .turns import AgentId, Turn, TurnBuffer

ByAgent = Mapping[AgentId, Any]
Chooser = Literal["policy", "driver"]
ACTION_APPLIED = "action_applied"  # The key of an info, which is False for a step that was ``never_delivered``.


class EpisodeState:
    """One episode. Samplers key their tables by this object, because an old id may be used again.

    A sampler reads the constructor's arguments, ``index``, ``report`` and ``reason``, and writes only ``memory``.
    All else changes under the lifecycle's lock, and each field has one writer, which is named beside it.

    Args:
        started_at: The ``file:line`` of the user's code that started it.
        rig: A label for logs and recordings.
        also_held: Set if a second hook runs in another process. The episode then keeps its slot until
            ``Slots.release`` too. The text says where, for a warning, such as "at its client".
        pause_reason: Says why its start is paused, or None, in place of the env's pauses. It is called under the lock.
        stop: That of its ``with`` block.
    """

    def __init__(
        self,
        episode_id: str,
        training_enabled: bool,
        started_at: str,
        explore: bool = True,
        *,
        rig: str | None = None,
        also_held: str | None = None,
        pause_reason: Callable[[], str | None] | None = None,
        stop: Callable[[], object] | None = None,
        loop: Any = None,
    ) -> None:
        self.episode_id = episode_id
        self.training_enabled = training_enabled
        self.started_at = started_at
        self.explore = explore
        self.rig = rig
        self.also_held = also_held
        self.pause_reason = pause_reason
        self.thread = threading.current_thread().name
        self.loop = loop  # The asyncio loop of the task that started it. An async hook runs there.

        self.turn_buffer = TurnBuffer()
        self.progress = Progress()
        self.last_action = LastAction()

        self.opened_at: float | None = None  # Lifecycle. None while its start is waiting.
        self.withdrawn = False  # Lifecycle. It was aborted while its start was waiting, which must begin again.
        self.ending: Ending | None = None  # Lifecycle. Set once, when it closes.
        self.block = None if stop is None else Block(stop)  # Lifecycle.
        # Stops. Set only on a copy, which stands for one more call of ``stop``. It is the episode that was copied.
        self.repeats: EpisodeState | None = None
        self.caused_pause: str | None = None  # Lifecycle. The reason, if this episode reached ``max_aborts``.
        self.options: dict[str, dict[str, Any]] = {}  # The driver's calls, by method and without the lock.
        self.last_call = 0.0  # Leases.
        self.index = -1  # StepQueue. A small number, which is its alone while the sampler is taking its steps.
        self.memory: Any = None  # The policy, for its recurrent state.

    @property
    def report(self) -> EpisodeReport | None:
        """None until the episode has closed."""
        return self.ending.report if self.ending else None

    @property
    def reason(self) -> str:
        """Why it closed, as the end of the sentence "It was aborted ..."."""
        return self.ending.reason if self.ending else ""

    @property
    def weights_version(self) -> int | None:
        """Of the policy that chose its latest action, if the sampler said."""
        return self.last_action.weights_version

    @property
    def in_stop(self) -> bool:
        """Whether its call of ``stop`` is due or under way."""
        return self.block is not None and self in self.block.calls

    def describe(self, now: float) -> OpenEpisode:
        age = 0.0 if self.opened_at is None else now - self.opened_at
        idle = 0.0 if self.progress.pending else now - self.last_call
        steps = self.ending.report.steps if self.ending else self.progress.made
        return OpenEpisode(self.episode_id, age, idle, steps, self.thread, self.started_at)


class Block:
    """A ``with`` block that was given a ``stop``."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self.stop = stop
        self.driver: int | None = None  # The id of the driver's thread, while the driver is in the block.
        self.calls: dict[EpisodeState, None] = {}  # Those of ``stop`` that are due or under way, oldest first.
        self.leave_by = math.inf  # After this, a start on the same device no longer waits for the driver to leave.
        self.late = False  # ``stop`` was repeated after that, or without waiting for the driver to leave.


class Abort(NamedTuple):
    """Why episodes are to be aborted.

    Attributes:
        reason: For when there is no error: "because ...".
        raised: A call that waits for an action raises ``error`` itself, and not ``EpisodeClosedError``.
        outcome: ABORTED, unless the other end of a connection has reaped or evicted them.
        fault: False if nothing went wrong, as for a pause, so that ``max_aborts`` does not count it.
    """

    error: BaseException | None
    reason: str = ""
    raised: bool = False
    outcome: Outcome = Outcome.ABORTED
    fault: bool = True


class Ending(NamedTuple):
    """How and when an episode closed. ``raised`` and ``fault`` are as in ``Abort``."""

    report: EpisodeReport
    reason: str
    at: float
    raised: bool
    fault: bool


class WaitingCall(Protocol):
    """A driver's call that waits for one step of each of its episodes. ``get_action.py`` has the only kind."""

    episodes: list[EpisodeState]

    @property
    def has_fallback(self) -> bool: ...

    def deliver(self, episode: EpisodeState, actions: ByAgent, weights_version: int | None = None) -> bool: ...


class Progress:
    """How many of an episode's steps the driver has made, the sampler has read, and the policy has answered."""

    __slots__ = ("answered", "call", "made", "pending", "read")

    def __init__(self) -> None:
        self.made = 0
        self.read = 0
        self.answered = 0
        self.pending: Step | None = None  # The step for which the driver is waiting.
        self.call: WaitingCall | None = None  # The call in which it waits.

    def step_made(self) -> None:
        self.made += 1

    def step_read(self, step: Step) -> None:
        self.read = step.number + 1

    def step_answered(self, step: Step) -> None:
        if step.number >= self.answered:
            self.answered = step.number + 1

    def begin_waiting(self, step: Step, call: WaitingCall) -> None:
        self.pending, self.call = step, call

    def end_waiting(self) -> None:
        self.pending, self.call = None, None


class LastAction:
    """The episode's latest action, until the next step reports what became of it."""

    __slots__ = ("applied", "fallbacks_in_a_row", "fallbacks_since", "given", "unreceived", "weights_version")

    def __init__(self) -> None:
        self.given: ByAgent | None = None  # As the driver got it or logged it.
        self.applied: ByAgent | None = None  # What took its place: a fallback, or the argument of log_applied.
        self.weights_version: int | None = None
        self.unreceived = False  # It never reached whoever was to apply it.
        self.fallbacks_in_a_row = 0
        self.fallbacks_since = 0.0  # When the driver began to wait for the first of those.

    @property
    def late(self) -> bool:
        return self.applied is not None and self.fallbacks_in_a_row > 0

    def chosen(self, actions: ByAgent, weights_version: int | None) -> None:
        """The policy answered in time, or the driver chose for itself."""
        self.given = actions
        self.weights_version = weights_version
        self.fallbacks_in_a_row = 0

    def fell_back(self, fallback: ByAgent, since: float) -> None:
        self.given = self.applied = fallback
        self.weights_version = None
        self.fallbacks_in_a_row += 1
        self.fallbacks_since = since

    def replaced(self, actions: ByAgent) -> None:
        self.applied = {**(self.applied or {}), **actions}

    def reported(self) -> None:
        """A new step carries it to the sampler, so it can no longer be replaced."""
        self.given = self.applied = None
        self.unreceived = False

    def taken_back(self, step: Step) -> None:
        """The sampler will never read ``step``, so the episode's last step has to carry this instead."""
        self.applied = step.applied


class Step(NamedTuple):
    """The turns of one call. All actions are members of the env's space.

    There are four kinds:

    - From ``get_action``: ``actions`` is None, and the driver waits for the sampler's answer.
    - From ``log_action``: it has the driver's ``actions``. The sampler still answers, once its policy has seen it.
    - *Decided* by a snapshot: it has ``actions`` and ``decisions``, and needs no answer.
    - The ``last``, which needs none either.

    Attributes:
        number: Its place in the episode, from 0.
        last: It closes the episode, and asks for no action.
        actions: None if the sampler is to choose them.
        chooser: Who chose ``actions``.
        decisions: What a snapshot computed for them, by agent. The core reads only their ``version``.
        applied: Actions that took the place of the previous step's, through ``log_applied`` or a fallback.
        late: The previous step's actions came too late, and the driver got its fallback.
    """

    episode: EpisodeState
    turns: dict[AgentId, Turn]
    number: int
    last: bool = False
    actions: ByAgent | None = None
    chooser: Chooser | None = None
    decisions: ByAgent | None = None
    applied: ByAgent | None = None
    late: bool = False

    def with_actions(self, actions: ByAgent, chooser: Chooser, decisions: ByAgent | None) -> Step:
        return Step(self.episode, self.turns, self.number, False, actions, chooser, decisions, self.applied, self.late)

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
    def never_delivered(self) -> bool:
        """Its action came after the episode had closed. A trainer that has stored the step already must mark it."""
        report = self.episode.report
        return report is not None and report.steps <= self.number

    @property
    def nbytes(self) -> int:
        total = 0
        for turn in self.turns.values():
            observation = turn.observation
            total += observation.nbytes if type(observation) is np.ndarray else weigh(observation)
            if turn.info:
                total += weigh(turn.info)
        return total


# Steps are the keys of the queue. A tuple is hashed by its values, and the dicts among these have no hash.
Step.__hash__ = object.__hash__  # type: ignore[method-assign]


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

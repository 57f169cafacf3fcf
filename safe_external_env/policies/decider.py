"""Decides steps from a snapshot, in the thread that asks for them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.turns import SOLO
from .preprocessing import Preprocessor
from .snapshot import Snapshot, SnapshotDecision

if TYPE_CHECKING:
    from ..core.episode_state import ByAgent, Step

_TIMEOUT_MARGIN = 10  # A call cannot be interrupted, so its timeout must be this many times its usual duration.


class SnapshotDecider:
    """For ``handle.set_decider``, and one agent. Threads may call it together, each with episodes of its own.

    A call that it declines, by returning None, is queued for the sampler instead.
    """

    batch = 1  # The sampler is woken when so many decided steps are unread.

    def __init__(self, random: np.random.Generator | None = None) -> None:
        self._random = random or np.random.default_rng()
        self._lock = threading.Lock()
        self._serving: tuple[Snapshot, Preprocessor] | None = None
        self._steps_since_swap = 0
        self._steps_allowed = math.inf
        self._starts_allowed = True
        self._usual_seconds = 0.0  # A moving average, over the calls that have a timeout.

    def swap(self, snapshot: Snapshot | None) -> None:
        """A call that has begun finishes with the snapshot that it began with. None declines every call."""
        serving = None if snapshot is None else (snapshot, snapshot.preprocessors[None].copy())
        with self._lock:
            self._serving = serving
            self._steps_since_swap = 0

    def allow(self, steps: int | None, *, starts: bool = True) -> None:
        """Decline a call that would decide more than ``steps`` from now, or without ``starts`` an episode's first."""
        with self._lock:
            self._steps_allowed = math.inf if steps is None else steps
            self._starts_allowed = starts

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> list[tuple[ByAgent, ByAgent]] | None:
        if timeout is not None and timeout < _TIMEOUT_MARGIN * self._usual_seconds:
            # A declined call is not timed. Without this decay, one slow call would have all later ones declined.
            self._usual_seconds *= 0.99
            return None
        with self._lock:
            serving = self._serving
            if serving is None or len(steps) > self._steps_allowed:
                return None
            if not self._starts_allowed and any(step.number == 0 for step in steps):
                return None
            self._steps_allowed -= len(steps)
        if timeout is None:
            return self._decide(steps, *serving)
        began = time.perf_counter()
        choices = self._decide(steps, *serving)
        seconds = time.perf_counter() - began
        self._usual_seconds = 0.9 * self._usual_seconds + 0.1 * seconds if self._usual_seconds else seconds
        return choices

    def decide(self, steps: Sequence[Step]) -> list[tuple[ByAgent, ByAgent]]:
        """Each step's actions and decisions, whatever ``allow`` has said. There must be a snapshot."""
        serving = self._serving
        if serving is None:
            raise RuntimeError("There is no snapshot to decide from.")
        return self._decide(steps, *serving)

    def _decide(
        self, steps: Sequence[Step], snapshot: Snapshot, preprocessor: Preprocessor
    ) -> list[tuple[ByAgent, ByAgent]]:
        if preprocessor.learns:
            with self._lock:
                seen = [preprocessor(step.turns[SOLO].observation, learn=True) for step in steps]
        else:
            seen = [preprocessor(step.turns[SOLO].observation) for step in steps]
        inputs = seen
        if snapshot.recurrent:
            inputs = [[*leaves, *(step.episode.memory or snapshot.state)] for leaves, step in zip(seen, steps)]
        outputs = snapshot.network(inputs)
        actions = self._choose(snapshot, steps, outputs)
        for_env = snapshot.scaling(actions)
        self._steps_since_swap += len(steps)

        choices: list[tuple[ByAgent, ByAgent]] = []
        rows = zip(steps, seen, zip(*outputs), zip(*actions), for_env)
        for step, observation, output, action, action_for_env in rows:
            decision = SnapshotDecision(action, observation if preprocessor.stages else (), output, snapshot.version)
            if snapshot.recurrent:
                step.episode.memory = output[-len(snapshot.state) :]
            choices.append(({SOLO: action_for_env}, {SOLO: decision}))
        return choices

    def _choose(self, snapshot: Snapshot, steps: Sequence[Step], outputs: list[Any]) -> list[Any]:
        """The leaves of the actions: drawn for the episodes that explore, and the best for the others."""
        exploring = [step.episode.explore for step in steps]
        if not (snapshot.explore and any(exploring)):
            return snapshot.choose(outputs)
        actions = snapshot.choose(outputs, self._random, self._steps_since_swap)
        if not all(exploring):
            greedy = np.logical_not(exploring)
            for drawn, best in zip(actions, snapshot.choose(outputs)):
                drawn[greedy] = best[greedy]
        return actions

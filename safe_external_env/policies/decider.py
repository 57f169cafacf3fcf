"""Decides steps from a snapshot, in the thread that asks for them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.turns import SOLO
from .preprocessing import Preprocessor
from .snapshot import Snapshot, SnapshotDecision

if TYPE_CHECKING:
    from ..core.records import ByAgent, Step

_MARGIN = 10  # A call cannot be interrupted, so its timeout must be this many times the usual cost.


class SnapshotDecider:
    """For ``port.decide_inline``, and one agent. Threads may be in it together, each with episodes of its own."""

    batch = 1  # The sampler is woken when so many decided steps are unread.

    def __init__(self, random: np.random.Generator | None = None) -> None:
        self._random = random or np.random.default_rng()
        self._lock = threading.Lock()
        self._serving: tuple[Snapshot, Preprocessor] | None = None
        self._steps = 0  # Since the swap.
        self._allowed, self._starts = math.inf, True
        self._cost = 0.0

    def swap(self, snapshot: Snapshot | None) -> None:
        """A call that has begun finishes with the snapshot that it began with. None declines every call."""
        serving = None if snapshot is None else (snapshot, snapshot.preprocessors[None].fork())
        with self._lock:
            self._serving, self._steps = serving, 0

    def allow(self, steps: int | None, *, starts: bool = True) -> None:
        """Decline a call that would decide more than ``steps`` from now, or without ``starts`` an episode's first."""
        with self._lock:
            self._allowed, self._starts = math.inf if steps is None else steps, starts

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> list[tuple[ByAgent, ByAgent]] | None:
        if timeout is not None and timeout < _MARGIN * self._cost:
            self._cost *= 0.99  # Or one slow call would decide for ever.
            return None
        with self._lock:
            serving = self._serving
            if serving is None or len(steps) > self._allowed or not (self._starts or all(s.number for s in steps)):
                return None
            self._allowed -= len(steps)
        if timeout is None:
            return self._decide(steps, *serving)
        began = time.perf_counter()
        choices = self._decide(steps, *serving)
        self._cost += (time.perf_counter() - began - self._cost) * (0.1 if self._cost else 1)
        return choices

    def decide(self, steps: Sequence[Step]) -> list[tuple[ByAgent, ByAgent]]:
        """Each step's actions and decisions, whatever the budget. There must be a snapshot."""
        serving = self._serving
        if serving is None:
            raise RuntimeError("There is no snapshot to decide from.")
        return self._decide(steps, *serving)

    def _decide(
        self, steps: Sequence[Step], snapshot: Snapshot, preprocessor: Preprocessor
    ) -> list[tuple[ByAgent, ByAgent]]:
        if preprocessor.learns:
            with self._lock:
                seen = [preprocessor(step.turns[SOLO].observation, True) for step in steps]
        elif preprocessor.is_idle:
            seen = [[step.turns[SOLO].observation] for step in steps]
        else:
            seen = [preprocessor(step.turns[SOLO].observation) for step in steps]
        if snapshot.recurrent:
            outputs = snapshot.network([[*own, *(s.episode.memory or snapshot.state)] for own, s in zip(seen, steps)])
        else:
            outputs = snapshot.network(seen)
        actions = self._choose(snapshot, steps, outputs)
        self._steps += len(steps)

        for_env, version = snapshot.scaling(actions), snapshot.version
        choices: list[tuple[ByAgent, ByAgent]] = []
        if len(steps) == 1:  # To index an array costs a fraction of iterating over it.
            decision = SnapshotDecision(
                [leaf[0] for leaf in actions], seen[0] if preprocessor.stages else (), [o[0] for o in outputs], version
            )
            choices.append(({SOLO: for_env[0]}, {SOLO: decision}))
        else:
            rows = zip(zip(*actions), seen if preprocessor.stages else repeat(()), zip(*outputs), repeat(version))
            choices = [
                ({SOLO: action}, {SOLO: tuple.__new__(SnapshotDecision, row)}) for action, row in zip(for_env, rows)
            ]
        if snapshot.recurrent:
            for step, (_, decisions) in zip(steps, choices):
                step.episode.memory = decisions[SOLO].outputs[-len(snapshot.state) :]
        return choices

    def _choose(self, snapshot: Snapshot, steps: Sequence[Step], outputs: list[Any]) -> list[Any]:
        exploring = [step.episode.explore for step in steps]
        if not (snapshot.explore and any(exploring)):
            return snapshot.choose(outputs)
        actions = snapshot.choose(outputs, self._random, self._steps)
        if not all(exploring):
            greedy = np.logical_not(exploring)
            for drawn, best in zip(actions, snapshot.choose(outputs)):
                drawn[greedy] = best[greedy]
        return actions

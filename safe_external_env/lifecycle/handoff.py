"""The sampler's side of the lifecycle: steps in the order of the calls, and their answers."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any, Callable, Protocol

from ..errors import SafeExternalEnvError
from .clock import Clock, Signal
from .ledger import AgentId
from .records import Record, Step

MAX_UNREAD_STEPS = 1_000
MAX_LATENCIES = 100_000

Refusal = Callable[[], SafeExternalEnvError]


class Gate(Protocol):
    """A sampler's refusals. Called under the lock, before anything changes."""

    def check_start(self, episode: Record) -> None: ...

    def check_step(self, episodes: Sequence[Record], logged: bool) -> None: ...


class Handoff:
    """Shares the lifecycle's lock. The first three methods take it; the others' callers hold it."""

    def __init__(self, lock: threading.RLock, clock: Clock) -> None:
        self._lock = lock
        self._clock = clock
        self._signal = Signal()
        self._asleep = False
        self._end: Refusal | None = None
        self._latencies: deque[float] | None = None
        self._worst_latency = 0.0
        self.unread: OrderedDict[Step, None] = OrderedDict()

    def take(self, deadline: float | None = None, limit: int | None = None) -> list[Step]:
        """Wait for steps, and return the oldest, at most one for each episode.

        Returns nothing once ``deadline`` has passed. After a stop, it delivers what is queued, then raises.
        """
        while True:
            with self._lock:
                if self.unread:
                    return self._pop(limit)
                if self._end:
                    raise self._end()
                if deadline is not None and self._clock.now() >= deadline:
                    return []
                self._asleep = True
            self._clock.wait(self._signal, deadline)

    def answer(self, steps: Sequence[Step], actions: Sequence[dict[AgentId, Any]]) -> None:
        """Hand each step its actions. An action for an episode that has closed goes nowhere."""
        with self._lock:
            for step, by_agent in zip(steps, actions):
                step.actions = by_agent
                _release(step)

    def drain_latencies(self) -> tuple[Sequence[float], float]:
        """The latest waits for an action since the previous call, and the worst. Starts the recording."""
        with self._lock:
            drained = (self._latencies or (), self._worst_latency)
            self._latencies, self._worst_latency = deque(maxlen=MAX_LATENCIES), 0.0
        return drained

    @property
    def full(self) -> bool:
        return len(self.unread) >= MAX_UNREAD_STEPS

    def put(self, step: Step) -> None:
        self.unread[step] = None
        self._wake()

    def withdraw(self, step: Step) -> bool:
        """Stop waiting for the step's answer. True if the sampler had not read it, and now never will."""
        _release(step)
        unread = step in self.unread
        self.unread.pop(step, None)
        return unread

    def end(self, refusal: Refusal) -> None:
        self._end = refusal
        self._wake()

    def record_latency(self, seconds: float) -> None:
        if self._latencies is not None:
            self._latencies.append(seconds)
            self._worst_latency = max(self._worst_latency, seconds)

    def _pop(self, limit: int | None) -> list[Step]:
        steps: dict[Record, Step] = {}
        for step in self.unread:
            if step.episode in steps or len(steps) == limit:
                break
            steps[step.episode] = step
        for step in steps.values():
            del self.unread[step]
        return list(steps.values())

    def _wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._signal.put(None)


def _release(step: Step) -> None:
    request, step.request = step.request, None
    if request:
        request.unanswered -= 1
        if not request.unanswered:
            request.signal.put(None)

"""The sampler's side of the lifecycle: steps in the order of the calls, and their answers."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any, Callable, Protocol

from ..errors import SafeExternalEnvError
from .clock import Clock, Signal
from .ledger import AgentId
from .records import Record, Request, Step

MAX_UNREAD_STEPS = 1_000
MAX_LATENCIES = 100_000
_LONGEST_GATHERING = 0.002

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
        self._waking: set[Request] = set()  # Answered, but their threads have not run yet.
        self._end: Refusal | None = None
        self._latencies: deque[float] | None = None
        self._worst_latency = 0.0
        self.unread: OrderedDict[Step, None] = OrderedDict()

    def take(self, deadline: float | None = None, limit: int | None = None) -> list[Step]:
        """Wait for steps, and return the oldest, at most one for each episode.

        Returns nothing once ``deadline`` has passed. After a stop, it delivers what is queued, then raises.
        """
        gathered = False
        while True:
            with self._lock:
                if self.unread:
                    return self._pop(limit)
                if self._end:
                    raise self._end()
                if deadline is not None and self._clock.now() >= deadline:
                    return []
                self._asleep, until = True, deadline
                if gathered:  # A thread that takes longer to wake, or never will, is not waited for.
                    self._waking.clear()
                elif self._waking:
                    gathered, until = True, self._clock.now() + _LONGEST_GATHERING
            self._clock.wait(self._signal, until)

    def answer(self, steps: Sequence[Step], actions: Sequence[dict[AgentId, Any]]) -> None:
        """Hand each step its actions. An action for an episode that has closed goes nowhere."""
        with self._lock:
            self._waking.clear()
            for step, by_agent in zip(steps, actions):
                step.actions = by_agent
                woken = _release(step)
                if woken and len(steps) > len(woken.steps):
                    self._waking.add(woken)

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
        # Threads that are waking may be about to ask again. The last of them wakes the sampler, which
        # then finds one large batch, not many small ones.
        if self._asleep and not self._waking:
            self._wake()

    def resumed(self, request: Request) -> None:
        """The request's thread runs again."""
        self._waking.discard(request)
        if self.unread and not self._waking:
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


def _release(step: Step) -> Request | None:
    """Returns the step's request if it has nothing more to wait for."""
    request, step.request = step.request, None
    if request is None:
        return None
    request.unanswered -= 1
    if request.unanswered:
        return None
    request.signal.put(None)
    return request

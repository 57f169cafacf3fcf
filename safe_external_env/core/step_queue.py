"""The queue between drivers and the one sampler: steps in the order of the calls, and their answers."""

from __future__ import annotations

import heapq
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import islice
from typing import Callable, Protocol

from .clock import Clock
from .records import ByAgent, Step
from .waiting import Waker, new_signal

MAX_UNREAD_STEPS = 1_000
MAX_UNREAD_BYTES = 128_000_000
MAX_LATENCIES = 100_000
_STEP_BYTES = 700  # Of a step with no values.
_LONGEST_GATHERING = 0.002

ErrorMaker = Callable[[], BaseException]  # Each thread that raises an error needs one of its own.


class Decider(Protocol):
    """Chooses actions in the caller's thread. Several threads may be in it, each with episodes of its own."""

    @property
    def batch(self) -> int:
        """The sampler is not woken for decided or last steps until so many are unread."""

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        """Each step's actions and decisions; or None, having changed nothing, to leave them to the sampler."""


class StepQueue:
    """Shares the lifecycle's lock. The sampler's methods take it; the callers of the others hold it."""

    def __init__(self, lock: threading.RLock, clock: Clock) -> None:
        self._lock = lock
        self._clock = clock
        self._signal, self._ring = new_signal()  # For ``take``.
        self._sleeper: Waker | None = None
        self._waking: set[object] = set()  # Requests that are answered, but whose callers have not run yet.
        self._end: ErrorMaker | None = None
        self._failure: BaseException | None = None
        self._bytes = 0
        self._urgent = False  # Until the queue is next empty: a step needs an answer, or ``wake`` was called.
        self._indices_made = 0
        self._free_indices: list[int] = []
        self._spent_indices: list[int] = []  # Free from the next take on, so that none appears twice in one.
        self._latencies: deque[float] | None = None
        self._worst_latency = 0.0
        self.neglected_since: float | None = None  # The first fallback since steps were last read.
        self.decider: Decider | None = None
        self.unread: OrderedDict[Step, int] = OrderedDict()  # With its bytes, unless a caller waits for it.
        self.unanswered: dict[Step, None] = {}  # Taken.

    # The sampler's side

    def take(self, deadline: float | None = None, limit: int | None = None, bulk: bool = False) -> list[Step]:
        gathered = False
        while True:
            with self._lock:
                if self._failure is not None:
                    failure, self._failure = self._failure, None
                    raise failure
                if self.unread and (limit != 0 or self.due or self._end):
                    one = limit != 0 and len(self.unread) == 1
                    return self._remove(list(self.unread) if one else self._oldest(limit, bulk))
                if self._end:
                    raise self._end()
                if deadline is not None and self._clock.now() >= deadline:
                    return []
                self._sleeper, until = self._ring, deadline
                if gathered:  # A caller that takes longer to wake, or never will, is not waited for.
                    self._waking.clear()
                    gathered = False
                elif self._waking:
                    gathered, until = True, self._clock.now() + _LONGEST_GATHERING
            self._clock.wait(self._signal, until)

    def notify(self, waker: Waker) -> None:
        with self._lock:
            self._sleeper = waker
            if self.unread or self._end or self._failure:
                self.wake()

    def take_settled(self, limit: int | None) -> list[Step]:
        with self._lock:
            steps = []
            for step in islice(self.unread, limit):
                if step.decisions is None and not step.last:
                    break
                steps.append(step)
            return self._remove(steps)

    def answer(self, steps: Sequence[Step], actions: Sequence[ByAgent]) -> None:
        """An action that nobody waits for any more goes nowhere."""
        with self._lock:
            self._waking.clear()
            for step, by_agent in zip(steps, actions):
                record = step.episode
                if record.answered <= step.number:
                    record.answered = step.number + 1
                request = record.request if record.pending is step and step.actions is None else None
                if request and request.deliver(record, by_agent) and len(steps) > len(request.records):
                    self._waking.add(request)
                self.unanswered.pop(step, None)  # Last, so that Ctrl-C above leaves it owed.

    def fail(self, error: BaseException) -> None:
        """Have the next ``take`` raise ``error``."""
        with self._lock:
            self._failure = self._failure or error
            self.wake()

    def drain_latencies(self) -> tuple[Sequence[float], float]:
        with self._lock:
            drained = (self._latencies or (), self._worst_latency)
            self._latencies, self._worst_latency = deque(maxlen=MAX_LATENCIES), 0.0
        return drained

    # The drivers' side

    @property
    def heavy(self) -> bool:
        return self._bytes >= MAX_UNREAD_BYTES

    @property
    def full(self) -> bool:
        return len(self.unread) >= MAX_UNREAD_STEPS or self._bytes >= MAX_UNREAD_BYTES

    def put(self, step: Step) -> None:
        if step.actions is None and not step.last:
            self.unread[step], self._urgent = 0, True
        else:
            size = self.unread[step] = step.nbytes + _STEP_BYTES
            self._bytes += size
            if step.decisions is None:
                self._urgent = self._urgent or not step.last
            elif step.episode.answered == step.number:
                step.episode.answered += 1
        self._wake_if_due()

    def put_decided(self, steps: Sequence[Step]) -> None:
        """As ``put`` for each, where the decider has just decided them in one call."""
        unread, total = self.unread, 0
        for step in steps:
            size = unread[step] = step.nbytes + _STEP_BYTES
            total += size
            step.episode.answered += 1
        self._bytes += total
        self._wake_if_due()

    @property
    def due(self) -> bool:
        """Whether the unread steps are worth a thread switch."""
        return self._urgent or not self.decider or len(self.unread) >= self.decider.batch or self.full

    def _wake_if_due(self) -> None:
        # Callers that are waking may be about to ask again. The last of them wakes the sampler, which
        # then finds one large batch, not many small ones.
        if self._sleeper and not self._waking and (self._urgent or self.due):
            self.wake()

    def resumed(self, request: object) -> None:
        """The request's caller runs again."""
        self._waking.discard(request)
        if self.unread and not self._waking:
            self.wake()

    def leave_behind(self, step: Step) -> None:
        """The step's caller goes on without its answer."""
        if self.unread.get(step) == 0:
            size = self.unread[step] = step.nbytes + _STEP_BYTES
            self._bytes += size

    def withdraw(self, step: Step) -> bool:
        """True if the sampler has not read the step, and now never will."""
        if step.number < step.episode.read:
            return False
        self._bytes -= self.unread.pop(step, 0)
        return True

    def end(self, make_error: ErrorMaker) -> None:
        self._end = make_error
        self.wake()

    def record_latency(self, seconds: float) -> None:
        if self._latencies is not None:
            self._latencies.append(seconds)
            if seconds > self._worst_latency:
                self._worst_latency = seconds

    def _oldest(self, limit: int | None, bulk: bool) -> list[Step]:
        steps: list[Step] = []
        seen = set()
        for step in self.unread:
            if len(steps) == limit or (step.episode in seen and not bulk):
                break
            steps.append(step)
            seen.add(step.episode)
        return steps

    def _remove(self, steps: list[Step]) -> list[Step]:
        self.neglected_since = None
        while self._spent_indices:
            heapq.heappush(self._free_indices, self._spent_indices.pop())
        unread = self.unread
        for step in steps:
            record = step.episode
            if record.index < 0:
                record.index = self._free_index()
            if record.pending is step and step.actions is not None and record.request:
                record.request.deliver(record, step.actions)  # It only waited for room.
            # No call from here to the del, so that Ctrl-C cannot leave a step both taken and unread.
            if step.decisions is None and not step.last:
                self.unanswered[step] = None
            record.read = step.number + 1
            self._bytes -= unread[step]
            del unread[step]
            if step.last:
                self._spent_indices.append(record.index)
        self._urgent = self._urgent and bool(unread)
        return steps

    def _free_index(self) -> int:
        if self._free_indices:
            return heapq.heappop(self._free_indices)
        self._indices_made += 1
        return self._indices_made - 1

    def wake(self) -> None:
        self._urgent = bool(self.unread)
        if self._sleeper:
            self._sleeper()
            self._sleeper = None

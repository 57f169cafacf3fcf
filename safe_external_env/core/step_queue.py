"""The queue between drivers and the one sampler: steps in the order of the calls, and their answers."""

from __future__ import annotations

import heapq
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Callable, Protocol

from .clock import Clock, Signal
from .episode_state import ByAgent, Step, WaitingCall
from .waiting import Waker

MAX_UNREAD_STEPS = 1_000
MAX_UNREAD_BYTES = 128_000_000
MAX_LATENCIES = 100_000
_STEP_BYTES = 700  # Of a step with no values.
_LONGEST_WAIT_FOR_CALLERS = 0.002

ErrorMaker = Callable[[], BaseException]  # Threads cannot share an error object: each raise adds to its traceback.


class InlineDecider(Protocol):
    """Chooses actions in the caller's thread. Several threads may be in it, each with episodes of its own."""

    @property
    def batch(self) -> int:
        """The sampler is not woken for decided or last steps until so many are unread."""

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        """Each step's actions and decisions; or None, having changed nothing, to leave them to the sampler."""


class StepQueue:
    """A step is *unread* until the sampler takes it, and then *unanswered* if it needs an answer.

    It shares the lifecycle's lock. The sampler's methods take that; the callers of the others hold it.
    """

    def __init__(self, lock: threading.RLock, clock: Clock) -> None:
        self._lock = lock
        self._clock = clock
        self.decider: InlineDecider | None = None
        # Each with its size in bytes. That is 0 while its caller waits, since a blocked caller can add no more.
        self.unread: OrderedDict[Step, int] = OrderedDict()
        self.unanswered: dict[Step, None] = {}
        self._unread_bytes = 0
        self._indices = _IndexPool()
        # When the first caller that has since had to fall back began to wait. Any answer resets it. That the
        # sampler takes steps proves nothing: the link takes them at once, however dead the server's policy is.
        self.policy_silent_since: float | None = None

        self._signal = Signal()  # What ``take`` sleeps on.
        self._wake_sampler: Waker | None = None  # Set while the sampler sleeps.
        self._urgent = False  # Some unread step is not to wait for a batch of the decider's.
        # Calls that were answered together, and whose threads have not run yet. They will probably ask again at
        # once, so the sampler is woken only after the last of them, and then finds one large batch, not many small.
        self._waking: set[WaitingCall] = set()
        self._end: ErrorMaker | None = None
        self._failure: BaseException | None = None

        self._latencies: deque[float] | None = None  # None until a sampler asks for them.
        self._worst_latency = 0.0

    # The sampler's side

    def take(self, deadline: float | None = None, limit: int | None = None, bulk: bool = False) -> list[Step]:
        """See ``EnvHandle.take``."""
        waited_for_callers = False
        while True:
            with self._lock:
                if self._failure is not None:
                    failure, self._failure = self._failure, None
                    raise failure
                if self.unread and (limit != 0 or self._worth_waking or self._end):
                    return self._mark_read(self._oldest(limit, bulk))
                if self._end:
                    raise self._end()
                if deadline is not None and self._clock.now() >= deadline:
                    return []
                self._wake_sampler, until = self._signal.put, deadline
                if waited_for_callers:  # One that is slow to wake, or never will, must not keep the sampler asleep.
                    self._waking.clear()
                    waited_for_callers = False
                elif self._waking:
                    waited_for_callers = True
                    until = self._clock.now() + _LONGEST_WAIT_FOR_CALLERS
            self._clock.wait(self._signal, until)

    def notify(self, waker: Waker) -> None:
        """For a sampler that never waits in ``take``: call ``waker`` once, when there is something to take."""
        with self._lock:
            self._wake_sampler = waker
            if self.unread or self._end or self._failure:
                self.wake_sampler()

    def take_decided(self, limit: int | None = None) -> list[Step]:
        """The oldest steps, up to the first that needs an answer. It never waits or raises, so any thread may call."""
        with self._lock:
            steps = []
            for step in islice(self.unread, limit):
                if step.needs_answer:
                    break
                steps.append(step)
            return self._mark_read(steps)

    def answer(self, steps: Sequence[Step], actions: Sequence[ByAgent], weights_version: int | None = None) -> None:
        """An action that nobody waits for any more goes nowhere."""
        with self._lock:
            self._waking.clear()
            for step, by_agent in zip(steps, actions):
                episode, progress = step.episode, step.episode.progress
                progress.step_answered(step)
                if step.actions is None:
                    self.policy_silent_since = None
                    # After a fallback or a close it is not pending, and the action must not reach a later call.
                    call = progress.call if progress.pending is step else None
                    woken = call is not None and call.deliver(episode, by_agent, weights_version)
                    if call is not None and woken and len(steps) > len(call.episodes):  # It is one of several.
                        self._waking.add(call)
                # Remove it last. If Ctrl-C interrupts delivery, the next take() finds it here and aborts the episode.
                self.unanswered.pop(step, None)

    def forget(self, steps: Iterable[Step]) -> None:
        """These were taken, and will never be answered."""
        with self._lock:
            for step in steps:
                self.unanswered.pop(step, None)
            owes_an_answer = self.unanswered or any(step.needs_answer for step in self.unread)
            if not owes_an_answer:  # Then its silence means nothing.
                self.policy_silent_since = None

    def set_decider(self, decider: InlineDecider | None) -> None:
        with self._lock:
            self.decider = decider
            self.wake_sampler()

    def wake(self) -> None:
        """Have a waiting ``take`` return the decided steps that are queued, however few."""
        with self._lock:
            self.wake_sampler()

    def fail(self, error: BaseException) -> None:
        """Have the next ``take`` raise ``error``."""
        with self._lock:
            self._failure = self._failure or error
            self.wake_sampler()

    def drain_latencies(self) -> tuple[Sequence[float], float]:
        """The latest waits for an action since the previous call, and the worst. None are kept before the first."""
        with self._lock:
            drained = (self._latencies or (), self._worst_latency)
            self._latencies, self._worst_latency = deque(maxlen=MAX_LATENCIES), 0.0
        return drained

    # The drivers' side

    @property
    def full_of_bytes(self) -> bool:
        return self._unread_bytes >= MAX_UNREAD_BYTES

    @property
    def full(self) -> bool:
        return len(self.unread) >= MAX_UNREAD_STEPS or self._unread_bytes >= MAX_UNREAD_BYTES

    def put(self, step: Step) -> None:
        if step.actions is None and not step.last:
            self.unread[step] = 0
        else:
            self._add_with_size(step)
        if step.needs_answer:
            self._urgent = True
        elif step.decisions is not None and step.episode.progress.answered == step.number:
            step.episode.progress.step_answered(step)  # A client's snapshot has chosen its action.
        self._wake_if_worthwhile()

    def put_decided(self, steps: Sequence[Step]) -> None:
        """As ``put`` for each, where the decider has just decided them in one call."""
        self.policy_silent_since = None
        for step in steps:
            self._add_with_size(step)
            step.episode.progress.step_answered(step)
        self._wake_if_worthwhile()

    def caller_woke(self, call: WaitingCall) -> None:
        self._waking.discard(call)
        if self.unread and not self._waking:
            self.wake_sampler()

    def caller_fell_back(self, step: Step, waiting_since: float) -> None:
        """The caller goes on without an answer to ``step``, so from now on that counts towards the bound in bytes."""
        if self.unread.get(step) == 0:
            self._add_with_size(step)
        if self.policy_silent_since is None and step.needs_answer:
            self.policy_silent_since = waiting_since

    def withdraw(self, step: Step) -> bool:
        """True if the sampler has not read the step, and now never will."""
        if step.number < step.episode.progress.read:
            return False
        self._unread_bytes -= self.unread.pop(step, 0)
        return True

    def end(self, make_error: ErrorMaker) -> None:
        """Have ``take`` raise, once all steps are read."""
        self._end = make_error
        self.wake_sampler()

    def note_latency(self, seconds: float) -> None:
        if self._latencies is not None:
            self._latencies.append(seconds)
            if seconds > self._worst_latency:
                self._worst_latency = seconds

    def wake_sampler(self) -> None:
        """Have it take whatever is unread, however little."""
        self._urgent = bool(self.unread)
        if self._wake_sampler:
            self._wake_sampler()
            self._wake_sampler = None

    @property
    def _worth_waking(self) -> bool:
        """Decided steps are read in batches, since to switch threads for each would slow the driver."""
        return self._urgent or not self.decider or len(self.unread) >= self.decider.batch or self.full

    def _wake_if_worthwhile(self) -> None:
        if self._wake_sampler and not self._waking and self._worth_waking:
            self.wake_sampler()

    def _add_with_size(self, step: Step) -> None:
        size = step.nbytes + _STEP_BYTES
        self.unread[step] = size
        self._unread_bytes += size

    def _oldest(self, limit: int | None, bulk: bool) -> list[Step]:
        steps: list[Step] = []
        episodes = set()
        for step in self.unread:
            if len(steps) == limit or (step.episode in episodes and not bulk):
                break
            steps.append(step)
            episodes.add(step.episode)
        return steps

    def _mark_read(self, steps: list[Step]) -> list[Step]:
        self._indices.recycle()
        for step in steps:
            episode, progress = step.episode, step.episode.progress
            if episode.index < 0:
                episode.index = self._indices.acquire()
            if step.actions is not None and progress.pending is step and progress.call:
                progress.call.deliver(episode, step.actions)  # It has its action, and only waited to be read.
            progress.step_read(step)
            needs_answer = step.needs_answer
            # Python handles Ctrl-C only at a call or a loop's turn. There is none in these lines, so the step is
            # never both unanswered and unread.
            if needs_answer:
                self.unanswered[step] = None
            self._unread_bytes -= self.unread[step]
            del self.unread[step]
            if step.last:
                self._indices.release(episode.index)
        if not self.unread:
            self._urgent = False
        return steps


class _IndexPool:
    """Small numbers for episodes. RLlib's old API stack never forgets a key, so ids in their place would leak."""

    def __init__(self) -> None:
        self._made = 0
        self._free: list[int] = []  # A heap.
        self._released: list[int] = []

    def acquire(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._made += 1
        return self._made - 1

    def release(self, index: int) -> None:
        """It is free only after ``recycle``, or two episodes in one take could have the same index."""
        self._released.append(index)

    def recycle(self) -> None:
        while self._released:
            heapq.heappush(self._free, self._released.pop())

"""When steps are processed: only inside ``sample()``, or all the time on a thread of their own."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from ...core.capabilities import Capabilities
from ...core.clock import Signal
from ...core.episode_state import ByAgent, EpisodeState, Step
from ...core.listeners import Listener
from ...samplers.interface import STOPS, EnvHandle
from ...samplers.pause_log import PauseLog
from ...samplers.start_gate import StartGate
from . import freezing
from .processor import ObservedSteps, SampleRequest, StepProcessor

# How many steps a snapshot decides before the runner is woken to write them. With many more than the first, steps
# live long enough to bring on full collections of garbage. The second is for when the writing must fit between two
# ticks of a real-time driver, or episode callbacks wait for it.
_STEPS_PER_WRITE = 256
_STEPS_PER_PROMPT_WRITE = 8


class _WakeAtEndings(Listener):
    """Wakes the runner when an episode closes. Its last step would otherwise wait for more decided steps to gather."""

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._wanted = False
        self._listening = False

    def set_wanted(self, wanted: bool) -> None:
        self._wanted = wanted
        if wanted and not self._listening:  # Not before, since a listener adds to the cost of every step.
            self._listening = True
            self._handle.lifecycle.listen(self)

    def closed(self, episode: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        if self._wanted:
            self._handle.step_queue.wake()


class Collector:
    """Serves in the thread that calls ``sample()``, so the driver waits while the learner updates."""

    def __init__(self, processor: StepProcessor, handle: EnvHandle) -> None:
        self.processor = processor
        self._handle = handle
        self._lock = threading.RLock()
        self._pause_log = PauseLog(handle)
        self._left_for_next_batch: list[ObservedSteps] = []
        self._wake_at_endings = _WakeAtEndings(handle)
        self._start_gate = StartGate(handle)
        self._ends_early = False
        handle.attach(Capabilities("The runner"))

    def collect(self, request: SampleRequest) -> list[Any]:
        """The chunks of episodes that make up one batch."""
        try:
            with self.between_steps():
                self.processor.begin(request)
            self._fill(request)
        except STOPS:
            chunks = self._pop_batch(request)
            if not chunks:  # Otherwise the next call raises, once these are delivered.
                raise
            return chunks
        else:
            return self._pop_batch(request)
        finally:
            self._ends_early = False
            with self.between_steps():
                self.processor.end(request)

    def end_early(self) -> None:
        """From any thread: have the present ``collect``, or else the next, return what there is."""
        self._ends_early = True

    def recover(self, error: BaseException) -> None:
        """``sample()`` has failed, and the open episodes have been aborted."""
        with self.between_steps():
            self.processor.backlog.lose_last_batch()
            if not isinstance(error, Exception):  # Ctrl-C may have come between taking steps and writing them.
                self._left_for_next_batch = []
                self.processor.truncate_all()

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, no step is processed, so the module, the connectors and the backlog may be touched.

        It is the lock itself: Ctrl-C could interrupt a context manager of our own while it holds the lock.
        """
        return self._lock

    def let_actions_through(self) -> None:
        """Call it between two pieces of a long job, so that a real-time driver does not wait for all of it."""

    def _pop_batch(self, request: SampleRequest) -> list[Any]:
        whole_episodes = request.episodes is not None
        # Counted first, since a real-time driver goes on adding.
        count = len(self.processor.backlog) if request.episodes is None else request.episodes
        chunks: list[Any] = []
        for _ in range(count):
            with self.between_steps():
                chunk = self.processor.pop_chunk(finished_only=whole_episodes)
            if chunk is None:
                break
            chunks.append(chunk)
            self.let_actions_through()
        return chunks

    def _fill(self, request: SampleRequest) -> None:
        """Serve the driver until the backlog holds what was asked for, or the deadline has passed."""
        handle, processor = self._handle, self.processor
        unanswered, self._left_for_next_batch = self._left_for_next_batch, []
        self._wake_at_endings.set_wanted(request.episodes is not None or processor.has_callbacks)
        self._start_gate.set_wanted(request.episodes is not None)
        serve = self._serve_with_snapshot if processor.snapshots.reader else self._serve_with_connectors
        try:
            self._limit_snapshot(request, unanswered)
            handle.begin()
            while not self._filled(request):
                self._start_gate.wants_more()
                until = self._pause_log.wait_until(request.deadline)
                unanswered = serve(request, unanswered, until)
                if handle.clock.now() >= until:
                    self._pause_log.explain_wait()
                    if until == request.deadline:
                        break
        finally:
            processor.snapshots.stop_deciding()
        # These actions belong to the next batch, so the next weights must choose them.
        self._left_for_next_batch = unanswered

    def _serve_with_connectors(
        self, request: SampleRequest, unanswered: list[ObservedSteps], until: float | None
    ) -> list[ObservedSteps]:
        """Answer these steps, wait for more, and return those of them that need an answer.

        Those are answered only by the next call. If the batch is full by then, the next weights must choose.
        """
        with self._lock:
            self.processor.answer(unanswered)
        steps = self._handle.take(until)
        with self._lock:
            return self.processor.write_steps(steps)

    def _serve_with_snapshot(
        self, request: SampleRequest, unanswered: list[ObservedSteps], until: float | None
    ) -> list[ObservedSteps]:
        """The same, while drivers decide most steps themselves."""
        handle, processor = self._handle, self.processor
        with self._lock:
            steps_per_write = _STEPS_PER_PROMPT_WRITE if processor.has_callbacks else _STEPS_PER_WRITE
            missing = self._missing_steps(request)
            processor.snapshots.decider.batch = steps_per_write if missing is None else min(steps_per_write, missing)
            processor.answer(unanswered)
        handle.take(until, limit=0)  # Only waits.
        with self._lock:
            processor.write_decided(self._missing_steps(request))
            if self._filled(request):
                return []
            unanswered = processor.write_steps(handle.take(deadline=0))  # Only takes.
            if unanswered:
                self._limit_snapshot(request, unanswered)
        return unanswered

    def _limit_snapshot(self, request: SampleRequest, unanswered: list[ObservedSteps]) -> None:
        """Let drivers decide what this batch has room for, and no more, so that the data stays on-policy."""
        decider = self.processor.snapshots.decider
        missing = self._missing_steps(request)
        if missing is None:  # Whole episodes. Each first step comes to the runner, which knows if one more is wanted.
            decider.allow(0 if self._filled(request) else None, starts=False)
        else:
            decider.allow(missing - sum(len(group.steps) for group in unanswered))

    def _missing_steps(self, request: SampleRequest) -> int | None:
        """None if the request is for whole episodes."""
        return None if request.steps is None else request.steps - self.processor.backlog.steps

    def _filled(self, request: SampleRequest) -> bool:
        backlog = self.processor.backlog
        if self._ends_early:
            return True
        if request.steps is not None:
            return backlog.steps >= request.steps
        return backlog.episodes >= (request.episodes or 0)


class RealtimeCollector(Collector):
    """Serves on a thread of its own from the first ``sample()`` on, into a backlog of at most ``max_steps``."""

    def __init__(self, processor: StepProcessor, handle: EnvHandle, max_steps: int) -> None:
        super().__init__(processor, handle)
        self._max_steps = max_steps
        self._request: SampleRequest | None = None  # The latest.
        self._thread_runs = False
        self._sample_waits = False  # For ``_request`` to be filled. Meanwhile no step may be dropped.
        self._wake_sample = Signal()
        self._failure: BaseException | None = None  # Of the serving thread, for the next ``sample()`` to raise.
        self._env_stopped: BaseException | None = None  # For every later ``sample()`` to raise.
        self._lock_is_wanted = False
        self._wake_at_endings.set_wanted(True)

    def collect(self, request: SampleRequest) -> list[Any]:
        try:
            return super().collect(request)
        finally:
            self._sample_waits = False

    def end_early(self) -> None:
        super().end_early()
        self._wake_sample.put()

    def recover(self, error: BaseException) -> None:
        with self.between_steps():
            self._sample_waits = False
            self.processor.backlog.lose_last_batch()

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        # Python's locks are not fair: with a busy driver, the serving thread would take this one again and again. So
        # ask it to hold back, and wait until it has let go once. The caller's own turn then follows at once.
        self._lock_is_wanted = True
        with self._lock:
            self._lock_is_wanted = False
        return self._lock

    def let_actions_through(self) -> None:
        # A forward pass gives up the GIL at each operation, and would wait a switch interval to get it back each
        # time. So let the driver run, and then stay out until the serving thread has answered it.
        time.sleep(0)
        with self.between_steps():
            pass

    # The thread that calls ``sample()``

    def _fill(self, request: SampleRequest) -> None:
        if not self._thread_runs:
            self._start(request)
        with self.between_steps():
            self._after_writing()  # ``begin`` may have written steps, which the previous request's bound applies to.
            self._request = request
            self._sample_waits = True
            # Overflow is dropped by the chunk, so no chunk may be a large part of the backlog.
            self.processor.longest_chunk = None if request.steps is None else max(self._capacity(request) // 4, 1)
            self._set_steps_per_write(request)
        self._handle.step_queue.wake()
        clock = self._handle.clock
        until = self._pause_log.wait_until(request.deadline)
        while True:
            with self.between_steps():
                failure, self._failure = self._failure, None
                if failure is not None:
                    raise failure
                if self._filled(request):
                    return
                if request.deadline is not None and clock.now() >= request.deadline:
                    self.processor.write_decided()
                    return
                if self._env_stopped is not None:
                    raise self._env_stopped.with_traceback(None)
            clock.wait(self._wake_sample, until)
            if clock.now() >= until:
                self._pause_log.explain_wait()
                until = self._pause_log.wait_until(request.deadline)

    def _start(self, request: SampleRequest) -> None:
        freezing.freeze_until_stopped(self._handle)
        self._handle.begin()
        self._request = request
        self._handle.supervisor.spawn(self._serve, "runner")

    # The serving thread

    def _serve(self) -> None:
        with self._lock:
            if self._thread_runs:  # An interrupted ``sample()`` had started one already.
                return
            self._thread_runs = True
        while True:
            try:
                # This only waits. Steps are taken under the lock, or ``sample()`` could write later ones first.
                self._handle.take(limit=0)
            except STOPS as stop:
                self._env_stopped = stop
                self._wake_sample.put()
                return
            except Exception as error:  # The snapshot raised it, in a driver's thread.
                self._fail(error)
                continue
            if self._lock_is_wanted:
                time.sleep(0)
            with self._lock:
                try:
                    self.processor.write_decided()
                    self.processor.answer(self.processor.write_steps(self._take_without_waiting()))
                    self._after_writing()
                except BaseException as error:
                    self._fail(error)

    def _take_without_waiting(self) -> list[Step]:
        try:
            return self._handle.take(deadline=0)
        except STOPS:  # The next wait raises it again.
            return []

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            if self._sample_waits:
                self._wake_sample.put()

    # Either thread, under the lock

    def _capacity(self, request: SampleRequest) -> int:
        return max(self._max_steps, request.steps or 0)

    def _set_steps_per_write(self, request: SampleRequest) -> None:
        """Fewer than usual if they would complete the batch, or ``sample()`` would wait for steps it does not need."""
        steps = _STEPS_PER_PROMPT_WRITE
        missing = self._missing_steps(request)
        if self._sample_waits and missing is not None and missing > 0:
            steps = min(steps, missing)
        self.processor.snapshots.decider.batch = steps

    def _after_writing(self) -> None:
        request = self._request
        assert request is not None
        self._set_steps_per_write(request)
        if not self._sample_waits:
            self.processor.backlog.trim(self._capacity(request), finished_only=request.steps is None)
        elif self._filled(request) and self._wake_sample.empty():
            self._wake_sample.put()

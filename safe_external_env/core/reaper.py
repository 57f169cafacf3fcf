"""The thread that closes the episodes whose driver has gone silent.

It also enforces the timeout of an asyncio task that waits for an action, in case that task's loop is frozen.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Callable

from .clock import Clock, Signal
from .episode_state import Abort, EpisodeState
from .leases import Leases
from .threads import Workers

# A task normally enforces its own timeout, and waits for the hook before it raises. It gets this long to do so.
LOOP_GRACE = 0.05
_REAP_AT_ONCE = 100  # The lock is released after so many, or a mass expiry would hold up the live episodes.


class Reaper:
    """Its thread ends when it finds no episode open. It shares the lock of the lifecycle, which does the closing.

    Args:
        has_work: Whether any episode is open.
        reap: Closes an episode whose lease has ended.
        abort: Closes episodes as aborted, and returns those that were still open.
        start_hooks: Has the hooks of closed episodes run on other threads. Called without the lock.
    """

    def __init__(
        self,
        lock: threading.RLock,
        clock: Clock,
        workers: Workers,
        leases: Leases,
        *,
        has_work: Callable[[], bool],
        reap: Callable[[EpisodeState], object],
        abort: Callable[[Sequence[EpisodeState], Abort], list[EpisodeState]],
        start_hooks: Callable[[Sequence[EpisodeState]], None],
    ) -> None:
        self._lock, self._clock, self._workers, self._leases = lock, clock, workers, leases
        self._has_work, self._reap, self._abort, self._start_hooks = has_work, reap, abort, start_hooks
        self._signal: Signal | None = None  # Wakes the thread. None while there is none.
        self._wakes_at = math.inf
        self._need_hooks: list[EpisodeState] = []
        self._waiting_tasks: dict[EpisodeState, tuple[float, Callable[[], BaseException]]] = {}

    def ensure_running(self) -> None:
        """Call it without the lock, after an episode has opened or ``watch_task`` was called."""
        needed = self._leases.length < math.inf or self._waiting_tasks
        if needed and self._signal is None and not self._workers.spawn(self._run, "reaper"):
            raise RuntimeError("Cannot start the thread that reaps episodes: the system has none left.")

    # The caller of these holds the lock.

    def reap_if_expired(self, episode: EpisodeState, now: float) -> bool:
        """Any thread that finds an expired lease calls this, so that a late call cannot revive the episode.

        The reaper's thread starts the hook. It needs no waking, since it is due at the same expiry.
        """
        if not self._leases.expired(episode, now):
            return False
        self._need_hooks.append(episode)
        self._reap(episode)
        return True

    def watch_task(self, episode: EpisodeState, deadline: float, make_error: Callable[[], BaseException]) -> None:
        """Abort ``episode`` just after ``deadline``. Its task would, but cannot while something blocks its loop."""
        self._waiting_tasks[episode] = (deadline + LOOP_GRACE, make_error)
        if deadline + LOOP_GRACE < self._wakes_at:
            self.wake()

    def unwatch_task(self, episode: EpisodeState) -> None:
        self._waiting_tasks.pop(episode, None)

    def wake(self) -> None:
        if self._signal is not None:
            self._signal.put()

    def _run(self) -> None:
        signal = Signal()
        with self._lock:
            if self._signal is not None:
                return  # Two episodes opened at once, and each started a thread.
            self._signal = signal
        while True:
            with self._lock:
                now = self._clock.now()
                self._reap_idlest(now)
                self._abort_overdue_tasks(now)
                closed, self._need_hooks = self._need_hooks, []
                finished = not self._has_work()
                if finished:
                    self._signal = None
                task_deadlines = [deadline for deadline, _ in self._waiting_tasks.values()]
                wakes_at = self._wakes_at = min([self._leases.next_expiry(now), *task_deadlines])
            self._start_hooks(closed)
            if finished:
                return
            self._clock.wait(signal, wakes_at if wakes_at < math.inf else None)

    def _reap_idlest(self, now: float) -> None:
        for _ in range(_REAP_AT_ONCE):
            idlest = self._leases.idlest
            if idlest is None or not self.reap_if_expired(idlest, now):
                return

    def _abort_overdue_tasks(self, now: float) -> None:
        for episode, (deadline, make_error) in list(self._waiting_tasks.items()):
            if deadline <= now:
                self.unwatch_task(episode)
                self._need_hooks += self._abort([episode], Abort(make_error(), raised=True))

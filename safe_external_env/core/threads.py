"""Threads for work that must neither block its caller nor queue behind other work."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Callable

from .spares import spares

Job = Callable[[], object]

_PAUSE = 0.001
_TRIES = 30  # To start a thread, one pause apart.


class Workers:
    """An elastic pool. While jobs are queued, an overseer adds a thread whenever none of them finishes.

    ``ThreadPoolExecutor`` does not serve: it has a ceiling, behind which a hook would wait for stuck
    ones, and it refuses work at interpreter exit, when the hooks matter most. Nor does a thread for each
    job: ten thousand quick hooks would then take seconds, spent fighting over the GIL.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Job] = deque()
        self._overseer: int | None = None
        self._moving = False  # A job has finished since the overseer last looked.
        self._threads: set[threading.Thread] = set()
        self._starting: set[threading.Thread] = set()  # Not alive yet, which looks the same as finished.
        self._prune_at = 0

    def submit(self, jobs: Sequence[Job]) -> None:
        """Have the jobs run on other threads, or on this one if none can be started."""
        if not jobs:
            return
        # The caller keeps no books that Ctrl-C could leave half done.
        with self._lock:
            self._jobs.extend(jobs)
            if self._overseer is not None:
                return
        if not self.spawn(self._oversee, "hook"):
            self._drain()

    def needs_this_thread(self) -> bool:
        """Whether jobs would be held up if a signal handler or finalizer blocked here."""
        return self._lock._is_owned() or self._overseer == threading.get_ident()  # type: ignore[attr-defined]

    def spawn(self, target: Callable[[], None], role: str) -> bool:
        """Start a thread that ``join`` waits for. False if the system, or a dying interpreter, refuses."""
        for _ in range(_TRIES):
            try:
                self._start(threading.Thread(target=target, name=f"safe_external_env-{role}", daemon=True))
            except (RuntimeError, MemoryError) as refusal:
                if spares.lend(target, refusal):
                    return True
                time.sleep(_PAUSE)
            else:
                return True
        return False

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                alive = [t for t in list(self._threads) if t.is_alive() and t is not threading.current_thread()]
            if not alive:
                return
            for thread in alive:
                thread.join(max(deadline - time.monotonic(), 0.0))

    def _start(self, thread: threading.Thread) -> None:
        try:
            with self._lock:
                if len(self._threads) >= self._prune_at:
                    self._threads -= {t for t in list(self._threads) if t not in self._starting and not t.is_alive()}
                    self._prune_at = 2 * len(self._threads)
                self._starting.add(thread)
                self._threads.add(thread)
            thread.start()
        finally:
            self._starting.discard(thread)

    def _oversee(self) -> None:
        me = threading.get_ident()
        with self._lock:
            if self._overseer is not None:
                return  # Two were sent for at once.
            self._overseer, self._moving = me, False
        job: Job | None = self._drain  # If it cannot go on adding threads, it does the work itself.
        try:
            while True:
                with self._lock:
                    self._overseer = None  # Before the look at the queue, since a finalizer may submit in here.
                    if len(self._jobs) <= 1:  # The last one has nothing behind it to hold up.
                        job = self._take()
                        return
                    self._overseer = me
                    moving, self._moving = self._moving, False
                if moving:
                    time.sleep(_PAUSE)
                elif not self.spawn(self._drain, "hook"):
                    return
        finally:
            if self._overseer == me:
                self._overseer = None
            if job:
                job()

    def _drain(self) -> None:
        while job := self._take():
            job()
            self._moving = True

    def _take(self) -> Job | None:
        with self._lock:
            return self._jobs.popleft() if self._jobs else None

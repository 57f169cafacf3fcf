"""Threads for work that must neither block its caller nor queue behind other work."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Callable

Job = Callable[[], object]

_PAUSE = 0.001


class Workers:
    """An elastic pool. While jobs are queued, an overseer adds a thread whenever none of them finishes.

    ``ThreadPoolExecutor`` does not serve: it has a ceiling, behind which a hook would wait for stuck
    ones, and it refuses work at interpreter exit, when the hooks matter most. Nor does a thread for each
    job: ten thousand quick hooks would then take seconds, spent fighting over the GIL.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Job] = deque()
        self._overseen = False
        self._moving = False  # A job has finished since the overseer last looked.
        self._threads: set[threading.Thread] = set()
        self._prune_at = 0

    def submit(self, jobs: Sequence[Job]) -> None:
        # The caller keeps no books that Ctrl-C could leave half done.
        with self._lock:
            self._jobs.extend(jobs)
            if self._overseen or not jobs:
                return
        if not self.spawn(self._oversee, "hook"):
            self._drain()

    def spawn(self, target: Callable[[], None], role: str) -> bool:
        """Start a thread that ``join`` waits for. False if the system, or a dying interpreter, refuses."""
        thread = threading.Thread(target=target, name=f"safe_external_env-{role}", daemon=True)
        with self._lock:
            if len(self._threads) >= self._prune_at:
                self._threads = {other for other in list(self._threads) if other.is_alive() or not other.ident}
                self._prune_at = 2 * len(self._threads)
            self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            with self._lock:
                self._threads.discard(thread)
            return False
        return True

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                alive = [t for t in list(self._threads) if t.is_alive() and t is not threading.current_thread()]
            if not alive:
                return
            for thread in alive:
                thread.join(max(deadline - time.monotonic(), 0.0))

    def _oversee(self) -> None:
        with self._lock:
            if self._overseen:
                return  # Two were sent for at once.
            self._overseen, self._moving = True, False
        while True:
            with self._lock:
                self._overseen = False  # Before the look at the queue, since a finalizer may submit in here.
                if len(self._jobs) <= 1:
                    job = self._take()
                    break
                self._overseen = True
                moving, self._moving = self._moving, False
            if moving:
                time.sleep(_PAUSE)
            elif not self.spawn(self._drain, "hook"):
                self._overseen = False
                job = self._drain
                break
        if job:  # The last one has nothing behind it to hold up.
            job()

    def _drain(self) -> None:
        while job := self._take():
            job()
            self._moving = True

    def _take(self) -> Job | None:
        with self._lock:
            return self._jobs.popleft() if self._jobs else None

"""Threads for work that must neither block its caller nor queue behind other work."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Callable


class Workers:
    """An elastic pool. While a job is queued, one thread that is not inside a job is on its way to it.

    ``ThreadPoolExecutor`` does not serve: it has a ceiling, behind which a hook would wait for stuck
    ones, and it refuses work at interpreter exit, when the hooks matter most.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._relief_coming = False
        self._threads: set[threading.Thread] = set()

    def submit(self, jobs: Sequence[Callable[[], object]]) -> None:
        # Always a new thread, and no bookkeeping that Ctrl-C could leave half done.
        self._jobs.extend(jobs)
        if jobs and not self.spawn(self._drain, "hook"):
            self._drain()

    def spawn(self, target: Callable[[], None], role: str) -> bool:
        """Start a thread that ``join`` waits for. False if the system, or a dying interpreter, refuses."""
        thread = threading.Thread(target=target, name=f"safe_external_env-{role}", daemon=True)
        with self._lock:
            self._threads = {thread, *(other for other in self._threads if other.is_alive() or not other.ident)}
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
                alive = [t for t in self._threads if t.is_alive() and t is not threading.current_thread()]
            if not alive:
                return
            alive[0].join(max(deadline - time.monotonic(), 0.0))

    def _relieve(self) -> None:
        with self._lock:
            self._relief_coming = False
        self._drain()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    return
                job = self._jobs.popleft()
                call_relief = bool(self._jobs) and not self._relief_coming
                self._relief_coming |= call_relief
            if call_relief and not self.spawn(self._relieve, "hook"):
                self._relief_coming = False
            job()

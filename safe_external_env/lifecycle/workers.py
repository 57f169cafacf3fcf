"""Threads for work that must neither block its caller nor queue behind other work."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Callable


class Workers:
    """An elastic pool. While a job is queued, one thread that is not inside a job is on its way to it.

    ``ThreadPoolExecutor`` does not serve: it has a ceiling, behind which a hook would wait for stuck
    ones, and it refuses work at interpreter exit, when the hooks matter most.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._spare = 0
        self._threads: set[threading.Thread] = set()

    def submit(self, jobs: Iterable[Callable[[], object]]) -> None:
        with self._lock:
            self._jobs.extend(jobs)
            needed = self._reserve_spare()
        if needed and not self.spawn(self._drain, "hook"):
            self._drain()

    def spawn(self, target: Callable[[], None], role: str) -> bool:
        """Start a thread that ``join`` waits for. False if the system, or a dying interpreter, refuses."""
        thread = threading.Thread(target=target, name=f"safe_external_env-{role}", daemon=True)
        with self._lock:
            try:
                thread.start()
            except RuntimeError:
                return False
            self._threads = {thread, *(other for other in self._threads if other.is_alive())}
        return True

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                alive = [t for t in self._threads if t.is_alive() and t is not threading.current_thread()]
            if not alive:
                return
            alive[0].join(max(deadline - time.monotonic(), 0.0))

    def _reserve_spare(self) -> bool:
        if not self._jobs or self._spare:
            return False
        self._spare += 1
        return True

    def _drain(self) -> None:
        while True:
            with self._lock:
                self._spare -= 1
                if not self._jobs:
                    return
                job = self._jobs.popleft()
                needed = self._reserve_spare()
            if needed and not self.spawn(self._drain, "hook"):
                with self._lock:
                    self._spare -= 1
            job()
            with self._lock:
                self._spare += 1

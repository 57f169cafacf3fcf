"""The lifecycle's only source of time and its only way to block. Tests inject their own."""

from __future__ import annotations

import threading
import time
from typing import Any, Callable

_LONGEST_WAIT = 86_400.0  # Locks overflow on a huge timeout; the waiter just waits again.
# A core that has been idle is slow to wake, which would make a fallback late. So a wait ends in short naps.
_EARLY, _NAP = 0.0005, 0.00005


class Signal:
    """A wake-up call for one waiter, which any thread, finalizer or signal handler may send.

    One that is sent before the wait is not lost, and a stale one is harmless, because every waiter checks its condition
    again under the lock. It is no ``SimpleQueue``, whose timed wait never ends if it is held up past its timeout.
    """

    __slots__ = ("_unsent", "empty", "get")

    def __init__(self) -> None:
        unsent = self._unsent = threading.Lock()
        unsent.acquire()
        self.get, self.empty = unsent.acquire, unsent.locked

    def put(self) -> None:
        try:  # noqa: SIM105 (on the path of every action)
            self._unsent.release()
        except RuntimeError:
            pass  # One is waiting to be heard already.


class Clock:
    """Monotonic time."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, signal: Signal, deadline: float | None) -> None:
        """Block until ``signal`` is sent or ``deadline`` has passed. May return sooner."""
        if deadline is None:
            signal.get()
            return
        left = deadline - self.now()
        signal.get(True, min(left - _EARLY, _LONGEST_WAIT) if left > _EARLY + _NAP else min(max(left, 0.0), _NAP))

    def alarm(self, loop: Any, deadline: float, callback: Callable[[], object]) -> Any:
        """Have this thread's asyncio loop call back at ``deadline``, or sooner. The result has a ``cancel()``."""
        # A loop rounds its sleep up to a millisecond, so the last one is spent polling.
        return loop.call_later(deadline - self.now() - 0.001, callback)

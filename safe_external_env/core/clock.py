"""The lifecycle's only source of time and its only way to block. Tests inject their own."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import sys
import threading
import time
from typing import Any, Callable, TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    _now = time.perf_counter  # Before Python 3.13, monotonic() moves in steps of 15.6 ms there.
    _winmm = ctypes.WinDLL("winmm")
else:
    _now = time.monotonic

_SLICE = 0.05
_LONGEST_WAIT = 86_400.0  # A lock refuses a huge timeout.

# A core that has been idle is slow to wake, which would make a fallback late. So the last part of a wait is made of
# many short ones.
_LAST_PART = 0.0005
_SHORT_WAIT = 0.00005


class Signal:
    """Wakes one waiting thread. Any thread, finalizer or handler of a system's signal may ``put`` it.

    One that is put before the wait is not lost, and a stale one is harmless, because every waiter checks its condition
    again. It is no ``SimpleQueue``, whose timed wait never ends if its thread is held up past the timeout.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Free while a wake-up is pending.
        self._lock.acquire()

    def put(self) -> None:
        try:  # noqa: SIM105 (on the path of every action)
            self._lock.release()
        except RuntimeError:
            pass  # One is pending already.

    def get(self, timeout: float = -1) -> None:
        """Wait for a wake-up, and use it up."""
        self._lock.acquire(True, timeout)

    def empty(self) -> bool:
        return self._lock.locked()


class Clock:
    """Monotonic time. On Windows it cannot be compared with ``time.monotonic()`` or a loop's time."""

    def now(self) -> float:
        return _now()

    def wait(self, signal: Signal, deadline: float | None) -> None:
        """Block until ``signal`` is put or ``deadline`` has passed. May return sooner."""
        if deadline is None:
            signal.get(_longest_wait())
            return
        left = deadline - self.now()
        if left > _LAST_PART + _SHORT_WAIT:
            timeout = min(left - _LAST_PART, _longest_wait())
        else:
            timeout = min(max(left, 0.0), _SHORT_WAIT)
        if sys.platform == "win32" and left < 2 * _SLICE:
            _winmm.timeBeginPeriod(1)  # Otherwise Windows ends a wait only at its next tick, up to 15.6 ms late.
            try:
                signal.get(timeout)
            finally:
                _winmm.timeEndPeriod(1)
        else:
            signal.get(timeout)

    def alarm(self, loop: Any, deadline: float, callback: Callable[[], object]) -> Any:
        """Have this thread's asyncio loop call back at ``deadline``, or sooner. The result has a ``cancel()``."""
        # A loop rounds its sleep up to a millisecond, so the last one is spent polling.
        return loop.call_later(deadline - self.now() - 0.001, callback)


def _longest_wait() -> float:
    """The main thread waits in slices, since it runs the signals' handlers, and only between waits.

    A signal does not end a wait if it comes just before it, or goes to another thread. On Windows it never does; and
    there every thread needs slices, to ask for a finer timer near its deadline.
    """
    in_slices = sys.platform == "win32" or threading.get_ident() == threading.main_thread().ident
    return _SLICE if in_slices else _LONGEST_WAIT


def wait_for_event(event: threading.Event, timeout: float | None = None) -> bool:
    """``event.wait(timeout)``, during which every signal's handler runs in good time."""
    deadline = float("inf") if timeout is None else _now() + timeout
    while not event.wait(min(deadline - _now(), _longest_wait())):
        if _now() >= deadline:
            return False
    return True


def wait_for_future(future: concurrent.futures.Future[T], timeout: float | None = None) -> T:
    """``future.result(timeout)``, during which every signal's handler runs in good time."""
    deadline = float("inf") if timeout is None else _now() + timeout
    while not future.done() and _now() < deadline:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            future.exception(min(deadline - _now(), _longest_wait()))
    return future.result(0)

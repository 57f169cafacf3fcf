"""What an operation is, and how a thread waits for one. ``aio.py`` is how a task of asyncio does."""

from __future__ import annotations

import threading
from typing import Any, Callable, Protocol

from .clock import Clock, Signal

# Called from any thread, perhaps under the lock, when an operation should be polled again. It must not block.
Waker = Callable[[], object]


class Operation(Protocol):
    """Something that may take time: a start, a request for actions, or a wait for hooks.

    ``submit`` and ``poll`` never wait for another thread. ``cancel`` may run an episode's hook, or wait for it.
    """

    deadline: float | None  # When to poll though no waker was called.

    def submit(self, waker: Waker) -> bool:
        """Begin. True if it is done already."""

    def poll(self) -> bool:
        """True once it is done. Raises if it failed; ``cancel`` is then called too."""

    def cancel(self, error: BaseException) -> None:
        """Undo whatever is under way, at any point after its construction."""


class _AwaitingTask(threading.local):
    """``aio.call`` sets these while this thread runs one of our plain methods for a task. Otherwise both are None."""

    loop: Any = None
    wait: Callable[[Operation, Clock], None] | None = None  # Suspends the task, where a thread would block.


awaiting_task = _AwaitingTask()


def wait(operation: Operation, clock: Clock) -> None:
    """Return when ``operation`` is done. Any exception cancels it, Ctrl-C included."""
    try:
        if awaiting_task.wait is not None:
            awaiting_task.wait(operation, clock)
            return
        signal = Signal()
        done = operation.submit(signal.put)
        while not done:
            clock.wait(signal, operation.deadline)
            done = operation.poll()
    except BaseException as error:
        operation.cancel(error)
        raise

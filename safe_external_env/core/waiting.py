"""What an operation is, and how a thread waits for one. ``aio`` is the other way to wait."""

from __future__ import annotations

import threading
from typing import Any, Callable, Protocol

from .clock import Clock, Signal

# Called from any thread, perhaps under the lock, when an operation should be polled again. It must not block.
Waker = Callable[[], object]


class Operation(Protocol):
    """Something that may take time, but never blocks: a start, a request for actions, or a wait for hooks."""

    deadline: float | None  # When to poll though no waker was called.

    def submit(self, waker: Waker) -> bool:
        """Begin. True if it is done already."""

    def poll(self) -> bool:
        """True once it is done. Raises if it failed; ``cancel`` is then called too."""

    def cancel(self, error: BaseException) -> None:
        """Undo whatever is under way, at any point after its construction."""


class _Local(threading.local):
    waiter: Callable[[Operation, Clock], None] | None = None  # Set while a call runs on behalf of a task.
    loop: Any = None  # That task's loop.
    spare: tuple[Signal, Waker] | None = None  # Of the last wait. A stale wake-up only costs the next a poll.


here = _Local()


def wait(operation: Operation, clock: Clock) -> None:
    """See ``operation`` through, in the way that suits the caller. Any exception cancels it, Ctrl-C included."""
    try:
        if here.waiter is not None:
            here.waiter(operation, clock)
            return
        # Taken out while in use, since a signal handler may wait in here too.
        (signal, waker), here.spare = here.spare or new_signal(), None
        done = operation.submit(waker)
        while not done:
            clock.wait(signal, operation.deadline)
            done = operation.poll()
        if signal.empty():
            here.spare = signal, waker
    except BaseException as error:
        operation.cancel(error)
        raise


def new_signal() -> tuple[Signal, Waker]:
    signal = Signal()
    return signal, signal.put

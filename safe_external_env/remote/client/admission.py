"""How a start on the client waits until the server has started the episode too."""

from __future__ import annotations

import copy
import threading
from typing import Callable

from ...core.clock import Clock
from ...core.episode_state import EpisodeState
from ...core.waiting import Waker


class Admission:
    """An operation, for ``Capabilities.admit``. The driver's thread waits for it, and the link's loop resolves it.

    The server times the wait for a slot, and answers with its own error. The deadline here is only for a server that
    is away, or does not answer.

    Args:
        send: Hands this start to the link's loop.
        answer_is_due: Whether the server has this start, or is about to get it.
        too_late: Makes the error for a start that got no answer in time.
        grace: How many seconds past the timeout the server may then take to answer.
    """

    def __init__(
        self,
        state: EpisodeState,
        timeout: float | None,
        clock: Clock,
        *,
        send: Callable[[Admission], object],
        answer_is_due: Callable[[EpisodeState], bool],
        too_late: Callable[[], BaseException],
        grace: float,
    ) -> None:
        self.state = state
        self.deadline = None if timeout is None else clock.now() + timeout
        self._timeout_ends = self.deadline
        self._held_since: float | None = None
        self._deadline_lock = threading.Lock()  # ``hold`` and ``poll`` both move it, each from its own thread.
        self._clock = clock
        self._send = send
        self._answer_is_due = answer_is_due
        self._too_late = too_late
        self._grace = grace
        self._waker: Waker = lambda: None
        self._resolved = False
        self._error: BaseException | None = None

    def time_left(self) -> float | None:
        """Of the start's own timeout."""
        now = self._clock.now() if self._held_since is None else self._held_since
        return None if self._timeout_ends is None else max(self._timeout_ends - now, 0.0)

    def hold(self, held: bool) -> None:
        """While the server holds starts, as during an update, their timeouts stand still."""
        time_left = self.time_left()
        if time_left is None or held == (self._held_since is not None):
            return
        now = self._clock.now()
        with self._deadline_lock:
            self._held_since = now if held else None
            self._timeout_ends = now + time_left
            self.deadline = None if held else self._timeout_ends
        self._waker()

    def resolve(self, error: BaseException | None) -> None:
        """Let the start go on, or have it raise ``error``. Only the first call counts."""
        if not self._resolved:
            self._error = error
            self._resolved = True
            self._waker()

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        self._send(self)
        return self.poll()

    def poll(self) -> bool:
        if self._resolved:
            if self._error is not None:
                raise copy.copy(self._error)  # Several threads may have been given this one error.
            return True
        with self._deadline_lock:
            if self.deadline is not None and self._clock.now() >= self.deadline:
                had_grace = self.deadline != self._timeout_ends
                if had_grace or not self._answer_is_due(self.state):
                    raise self._too_late()
                self.deadline += self._grace
        return False

    def cancel(self, error: BaseException) -> None:
        """Nothing to undo: the core calls ``start_failed`` on its listeners, and the relay then tells the server."""

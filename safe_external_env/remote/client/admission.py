"""The operation by which a start on the client waits for the server's consent."""

from __future__ import annotations

import copy
from typing import Callable

from ...core.clock import Clock
from ...core.hooks import HOOK_GRACE
from ...core.records import Record
from ...core.waiting import Waker


class Admission:
    """The server times the wait for a slot. The deadline here is for a server that is away, or does not answer.

    Args:
        post: Hands it to the link.
        give_up: At the deadline, the error to raise; or, if patient, None to wait for an answer that is due.
    """

    def __init__(
        self,
        record: Record,
        timeout: float | None,
        clock: Clock,
        post: Callable[[Admission], object],
        give_up: Callable[[bool], BaseException | None],
        link_timeout: float,
    ) -> None:
        self.record = record
        self.deadline = self._until = None if timeout is None else clock.now() + timeout
        self._clock, self._post, self._give_up = clock, post, give_up
        self._grace = link_timeout + HOOK_GRACE
        self._waker: Waker = lambda: None
        self._settled = False
        self._error: BaseException | None = None

    def time_left(self) -> float | None:
        return None if self._until is None else max(self._until - self._clock.now(), 0.0)

    def settle(self, error: BaseException | None) -> None:
        if not self._settled:
            self._error, self._settled = error, True
            self._waker()

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        self._post(self)
        return self.poll()

    def poll(self) -> bool:
        if self._settled:
            if self._error is not None:
                raise copy.copy(self._error)  # Several threads may be given the one error.
            return True
        if self.deadline is not None and self._clock.now() >= self.deadline:
            error = self._give_up(self.deadline == self._until)
            if error is not None:
                raise error
            self.deadline += self._grace
        return False

    def cancel(self, error: BaseException) -> None:
        """The core tells the link of an episode that did not open."""

"""Fits the writer's work into the time between a driver's steps."""

from __future__ import annotations

import time
from typing import Callable

_WORK, _REST = 0.0002, 0.00005  # Seconds, as are all of these.
# A step passes between the driver's thread and the sampler's. To work in each gap would delay it several times.
_REST_FOR_A_STEP = 0.0004
_LONGEST_WAIT_FOR_A_STEP = 0.0015  # A driver that is slower than this can afford to wait for a chunk.
# A driver that never rests keeps the GIL for 5 ms after each pause, and the writer would never catch up.
_GIVE_UP_AFTER = 0.1


class Pacer:
    """Hands the GIL to the driver every fraction of a millisecond. Python itself would take 5 ms to.

    Args:
        progress: Gives a number that changes whenever the driver makes a call.
    """

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress = progress
        self.restart()

    def restart(self) -> None:
        """The writer has caught up."""
        now = time.perf_counter()
        self._next, self._last = now + _WORK, now + _GIVE_UP_AFTER

    def pause_if_due(self) -> None:
        if self._next < time.perf_counter() < self._last:
            before = self._progress()
            time.sleep(_REST)
            if self._progress() != before:
                time.sleep(_REST_FOR_A_STEP)
            self._next = time.perf_counter() + _WORK

    def wait_for_a_step(self) -> None:
        """Call before work that cannot pause, such as compressing a chunk, so that it begins just after a step.

        That work takes up to a millisecond. Begun just before a step, it would make a driver at 1 kHz late.
        """
        before, give_up = self._progress(), min(time.perf_counter() + _LONGEST_WAIT_FOR_A_STEP, self._last)
        while time.perf_counter() < give_up:
            time.sleep(_REST)
            if self._progress() != before:
                time.sleep(_REST_FOR_A_STEP / 2)
                break
        self._next = time.perf_counter() + _WORK

"""A fixed schedule for a control loop, which times each tick from when it was due."""

import asyncio
import time
from array import array

import numpy as np


class Schedule:
    """Ticks fall on a fixed grid, so a late one delays no later one and cannot hide by slowing the loop down::

        for tick in schedule.ticks(200):
            action = episode.get_action(observe(tick))
            schedule.acted()
            episode.log_returns(reward)

    Attributes:
        delays: For each tick, the seconds from when it was due to its ``acted()``. A tick that was skipped, because
            the next was due already, has the delay until the first action after it.
    """

    def __init__(self, hertz, now=time.perf_counter, sleep=time.sleep):
        self.period, self.delays = 1 / hertz, array("d")
        self._now, self._sleep = now, sleep
        self._unserved = []

    def ticks(self, count):
        """Yield the number of each tick when it is due. Each call lays a new grid, as a rig does after a reset."""
        for tick, due in self._grid(count):
            wait = due - self._now()
            if wait > 0:
                self._sleep(wait)
            if self._now() < due + self.period or tick == count - 1:
                yield tick

    async def async_ticks(self, count):
        """The same, for ``async for``."""
        for tick, due in self._grid(count):
            await asyncio.sleep(due - self._now())
            if self._now() < due + self.period or tick == count - 1:
                yield tick

    def _grid(self, count):
        first = self._now() + self.period
        for tick in range(count):
            self._unserved.append(first + tick * self.period)
            yield tick, self._unserved[-1]

    def acted(self):
        now = self._now()
        self.delays.extend(now - due for due in self._unserved)
        self._unserved.clear()

    @property
    def late_share(self):
        """Of ticks whose action came when the next was due already."""
        return float(np.mean(np.array(self.delays) >= self.period))

    def __str__(self):
        p50, p99, worst = 1e3 * np.percentile(self.delays, [50, 99, 100])
        return (
            f"{self.late_share:.3%} of {len(self.delays)} ticks late; from tick to action "
            f"{p50:.3f} ms at p50, {p99:.3f} at p99, {worst:.1f} at worst"
        )

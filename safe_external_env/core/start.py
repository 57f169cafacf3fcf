"""The operation that opens an episode, once it has a slot."""

from __future__ import annotations

import math

from ..errors import InvalidStepError
from .hooks import HOOK_GRACE, HOOK_WAIT
from .lifecycle import Lifecycle
from .records import Record
from .reports import Outcome
from .waiting import Waker, here, wait

MAX_WAITERS = 10_000


def open_episode(lifecycle: Lifecycle, record: Record, timeout: float | None) -> None:
    """Open ``record``, once the sampler has admitted it and it has a slot."""
    record.loop = here.loop
    operation, capabilities = Start(lifecycle, record, timeout), lifecycle.capabilities
    if capabilities.admit is None:
        wait(operation, lifecycle.clock)
        return
    with lifecycle.lock:
        operation.check()
    try:
        wait(capabilities.admit(record, timeout), lifecycle.clock)
        wait(operation, lifecycle.clock)
    except BaseException:
        with lifecycle.lock:
            if capabilities.closed and record.report is None:
                capabilities.closed(record)
        raise


class Start:
    def __init__(self, lifecycle: Lifecycle, record: Record, timeout: float | None) -> None:
        self._lifecycle = lifecycle
        self._record = record
        if timeout is None:
            # A slot that only waits for its hook is as good as free. Refusing it would fail a driver that
            # starts again straight after being reaped.
            timeout = HOOK_GRACE if lifecycle.slots.on_limit == "raise" else math.inf
        self._give_up = lifecycle.clock.now() + timeout
        self.deadline: float | None = None

    def submit(self, waker: Waker) -> bool:
        lifecycle, slots = self._lifecycle, self._lifecycle.slots
        with lifecycle.lock:
            self.check()
            admitted = slots.has_one_for(self._record)
            if admitted:
                lifecycle.admit(self._record)
            elif (
                (slots.on_limit == "raise" and slots.spare <= 0)
                or lifecycle.hooks.running_here  # A hook that waited could be waiting for its own slot.
                or len(slots.line) >= MAX_WAITERS
            ):
                raise slots.reject(lifecycle.clock.now())
            else:
                slots.line[self._record] = waker
        return self._opened() if admitted else self.poll()

    def poll(self) -> bool:
        lifecycle, slots, record = self._lifecycle, self._lifecycle.slots, self._record
        with lifecycle.lock:
            self.check()
            now = lifecycle.clock.now()
            # The slot is looked at before the deadline, so one that frees at the deadline is taken.
            admitted = slots.has_one_for(record)
            victims = [] if admitted else self._evict()
            if admitted:
                lifecycle.admit(record)
                slots.leave_line(record)
            elif victims:  # An episode was closed for this start; give its hook time.
                self._give_up = max(self._give_up, now + HOOK_GRACE)
            elif now >= self._give_up:
                slots.leave_line(record)
                raise slots.reject(now)
        if admitted:
            return self._opened()
        lifecycle.hooks.run_elsewhere(victims)
        lifecycle.hooks.report_stuck()
        self.deadline = min(self._give_up, now + HOOK_WAIT)
        return False

    def cancel(self, error: BaseException) -> None:
        with self._lifecycle.lock:
            self._lifecycle.slots.leave_line(self._record)
        self._lifecycle.abort_own([self._record], error)

    def check(self) -> None:
        lifecycle, episode_id = self._lifecycle, self._record.episode_id
        if lifecycle.stopped:
            raise lifecycle.stopped()
        if episode_id in lifecycle.open:
            raise InvalidStepError(
                f"Episode {episode_id!r} is already started, at {lifecycle.open[episode_id].started_at}. "
                "Pass another id, or None for a fresh one."
            )
        if episode_id in lifecycle.history.closed:
            raise lifecycle.history.error(episode_id, lifecycle.clock.now())
        lifecycle.capabilities.check_start(self._record)

    def _evict(self) -> list[Record]:
        lifecycle = self._lifecycle
        if lifecycle.slots.on_limit != "evict" or not lifecycle.open or lifecycle.slots.spare >= 0:
            return []
        victim = lifecycle.leases.idlest or next(iter(lifecycle.open.values()))
        lifecycle.close_episode(victim, Outcome.EVICTED, f"to make room for episode {self._record.episode_id!r}")
        if lifecycle.slots.spare < 0:
            lifecycle.slots.wake()
        return [victim]

    def _opened(self) -> bool:
        self._lifecycle.ensure_reaper()
        return True

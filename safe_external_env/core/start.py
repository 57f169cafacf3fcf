"""Opening an episode: it waits out a pause, is admitted by the sampler if need be, and then takes a slot."""

from __future__ import annotations

import math
from typing import Callable

from . import messages
from .episode_state import EpisodeState
from .hooks import HOOK_GRACE, HOOK_WAIT
from .lifecycle import Lifecycle
from .reports import Outcome
from .waiting import Waker, wait

MAX_WAITERS = 10_000


def open_episode(lifecycle: Lifecycle, new_episode: Callable[[], EpisodeState], timeout: float | None) -> None:
    """Return when an episode is open. ``timeout`` covers all the waits, except the time that starts are held.

    If a pause or an abort comes while it waits for a slot, it gives up that attempt, and begins again with a new
    episode. Otherwise it would keep its admission for the whole pause, or open an episode that is already aborted.
    """
    give_up_at = math.inf if timeout is None else _unheld_time(lifecycle) + timeout
    while True:
        episode = new_episode()
        try:
            _try_to_open(lifecycle, episode, give_up_at)
            if episode.opened_at is not None:
                return
        except BaseException as error:
            lifecycle.start_failed(episode, error)
            raise
        lifecycle.start_failed(episode, None)


def _try_to_open(lifecycle: Lifecycle, episode: EpisodeState, give_up_at: float) -> None:
    clock, admit = lifecycle.clock, lifecycle.capabilities.admit
    wait(_WaitForResume(lifecycle, episode, give_up_at), clock)
    if admit is not None:
        time_left = None if give_up_at == math.inf else max(give_up_at - _unheld_time(lifecycle), 0.0)
        # Whoever admits it may be waiting for this very hook to return, so a hook is not made to wait.
        wait(admit(episode, 0.0 if lifecycle.hooks.running_here else time_left), clock)
    wait(_TakeSlot(lifecycle, episode, give_up_at), clock)


class _WaitForResume:
    """Done at once, unless there is a pause or a hold. It is not in the line for slots, where it would block others."""

    def __init__(self, lifecycle: Lifecycle, episode: EpisodeState, give_up_at: float) -> None:
        self._lifecycle = lifecycle
        self._episode = episode
        self._give_up_at = give_up_at
        self.deadline: float | None = None

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self.poll()

    def poll(self) -> bool:
        lifecycle, pauses, episode = self._lifecycle, self._lifecycle.pauses, self._episode
        with lifecycle.lock:
            lifecycle.check_start(episode)
            reason = pauses.reason_for(episode)
            if reason is None and not pauses.holds:
                pauses.waiting.pop(episode, None)
                return True
            now = lifecycle.clock.now()
            time_left = self._give_up_at - pauses.unheld_time(now)
            if reason is not None and (time_left <= 0 or lifecycle.hooks.running_here):
                raise messages.paused(reason)
            if episode not in pauses.waiting and lifecycle.waiting_starts >= MAX_WAITERS:
                raise messages.paused(reason or "the learner is updating")
            pauses.waiting[episode] = self._waker
            self.deadline = None if pauses.holds or time_left == math.inf else now + time_left
            return False

    def cancel(self, error: BaseException) -> None:
        with self._lifecycle.lock:
            self._lifecycle.pauses.waiting.pop(self._episode, None)


class _TakeSlot:
    """Done when the episode is open. It is also done, with the episode not open, when the start must begin again."""

    def __init__(self, lifecycle: Lifecycle, episode: EpisodeState, give_up_at: float) -> None:
        self._lifecycle = lifecycle
        self._episode = episode
        if give_up_at == math.inf and lifecycle.slots.on_limit == "raise":
            # Even "raise" waits a little for a hook that is running. Otherwise a driver that starts again straight
            # after being reaped would be refused its own slot.
            give_up_at = _unheld_time(lifecycle) + HOOK_GRACE
        self._give_up_at = give_up_at
        self.deadline: float | None = None

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self.poll()

    def poll(self) -> bool:
        lifecycle, slots, episode = self._lifecycle, self._lifecycle.slots, self._episode
        evicted: list[EpisodeState] = []
        with lifecycle.lock:
            lifecycle.check_start(episode)
            lifecycle.pauses.waiting.pop(episode, None)
            now = lifecycle.clock.now()
            if episode.withdrawn or lifecycle.pauses.reason_for(episode) is not None:
                slots.leave_line(episode)
                return True
            if lifecycle.pauses.holds:
                self.deadline = None
                return episode not in slots.line  # One that is in line keeps its place. Any other begins again.
            unheld_time = lifecycle.pauses.unheld_time(now)
            # The slot is looked at before the deadline, so one that frees at the deadline is taken.
            if not slots.has_one_for(episode):
                evicted = self._stay_in_line(now, unheld_time)
                self.deadline = now + min(self._give_up_at - unheld_time, HOOK_WAIT)
            elif not self._waits_for_device(now, self._give_up_at - unheld_time):
                lifecycle.open_episode(episode)
                slots.leave_line(episode)
        if episode.opened_at is not None:
            lifecycle.reaper.ensure_running()
            return True
        lifecycle.hooks.start(evicted)
        lifecycle.warn_of_stuck_hooks()
        return False

    def cancel(self, error: BaseException) -> None:
        with self._lifecycle.lock:
            self._lifecycle.pauses.waiting.pop(self._episode, None)
            self._lifecycle.slots.leave_line(self._episode)

    def _waits_for_device(self, now: float, time_left: float) -> bool:
        """Whether to wait, because an earlier episode's ``stop`` is under way or about to come on this one's device.

        Once out of time, it overtakes a driver that has not left its block, but raises if a call is under way.
        """
        lifecycle, episode = self._lifecycle, self._episode
        if not lifecycle.stops.unfinished:
            return False
        earlier = lifecycle.stops.being_stopped(episode)
        seconds = min(time_left, HOOK_WAIT if earlier else lifecycle.stops.drivers_leave_by(episode) - now)
        if seconds <= 0 or not _may_wait(lifecycle):
            if earlier:
                raise messages.being_stopped(earlier)
            return False
        if episode not in lifecycle.slots.line:
            lifecycle.pauses.waiting[episode] = self._waker
        self.deadline = now + seconds
        return True

    def _stay_in_line(self, now: float, unheld_time: float) -> list[EpisodeState]:
        """Raise if this start may not wait, or may wait no longer. Returns the episodes that it evicted."""
        lifecycle, slots, episode = self._lifecycle, self._lifecycle.slots, self._episode
        if lifecycle.leases.idlest is not None:  # After the process has stood still, the reaper may not have run yet.
            lifecycle.reaper.reap_if_expired(lifecycle.leases.idlest, now)
        if episode not in slots.line:
            hopeless = slots.on_limit == "raise" and slots.free_after_hooks <= 0
            if hopeless or not _may_wait(lifecycle):
                raise slots.limit_error(now)
            slots.join_line(episode, self._waker)
        if slots.on_limit == "evict" and lifecycle.open and slots.free_after_hooks < 0:
            self._give_up_at = max(self._give_up_at, unheld_time + HOOK_GRACE)  # Or it would evict for nothing.
            return [self._evict()]
        if unheld_time >= self._give_up_at:
            slots.leave_line(episode)
            raise slots.limit_error(now)
        return []

    def _evict(self) -> EpisodeState:
        lifecycle = self._lifecycle
        victim = lifecycle.leases.idlest or next(iter(lifecycle.open.values()))
        lifecycle.close_episode(victim, Outcome.EVICTED, f"to make room for episode {self._episode.episode_id!r}")
        if lifecycle.slots.free_after_hooks < 0:  # Others in line need a victim too.
            lifecycle.slots.wake_line()
        return victim


def _unheld_time(lifecycle: Lifecycle) -> float:
    with lifecycle.lock:
        return lifecycle.pauses.unheld_time(lifecycle.clock.now())


def _may_wait(lifecycle: Lifecycle) -> bool:
    """A hook may not: it holds its own episode's slot, and could be waiting for that very one."""
    return lifecycle.hooks.running_here is None and lifecycle.waiting_starts < MAX_WAITERS

"""Keeps a late call of ``stop`` from switching off a device under a later episode that knows nothing of it.

``stop`` is called when its episode closes, and again when the driver leaves the block, which may be much later. So a
start on the same device waits for the calls that are under way, and briefly for the driver to leave. If that driver
takes longer, its second call aborts the later episode. ``hooks.py`` makes the calls.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Callable

from .clock import Clock
from .episode_state import Abort, EpisodeState
from .hooks import Hooks

LEAVE_GRACE = 0.5  # How long a driver gets to leave its block, once the episode has closed and its hook has returned.


def device_of(stop: object) -> Hashable:
    """Equal for functions that do the same to the same objects. Each ``motor.off`` or ``lambda`` is a new object."""
    if isinstance(stop, partial):
        return device_of(stop.func), *map(_identity, (*stop.args, *stop.keywords.values()))
    if not inspect.isfunction(stop):
        return _identity(stop)
    captured = [*(stop.__defaults__ or ()), *(stop.__kwdefaults__ or {}).values()]
    for cell in stop.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            captured.append(cell.cell_contents)
    return stop.__code__, *map(_identity, captured)


def _identity(value: object) -> Hashable:
    if type(value) in (int, float, str, bytes):
        return value
    if inspect.ismethod(value):
        return "method", id(value.__self__), id(value.__func__)
    return "object", value if inspect.isbuiltin(value) else id(value)


class Stops:
    """The closed episodes whose ``stop`` may still be called. It shares the lifecycle's lock.

    Args:
        abort: Closes episodes as aborted.
        one_device: Only one episode is open at a time, so all share a device, whatever their ``stop`` is.
    """

    def __init__(
        self,
        lock: threading.RLock,
        clock: Clock,
        hooks: Hooks,
        open_episodes: Mapping[str, EpisodeState],
        abort: Callable[[Sequence[EpisodeState], Abort], object],
        one_device: bool,
    ) -> None:
        self._lock, self._clock, self._hooks = lock, clock, hooks
        self._open, self._abort, self._one_device = open_episodes, abort, one_device
        self.by_device: dict[Hashable, dict[EpisodeState, None]] = {}

    def repeat_for_slow_drivers(self) -> None:
        """The process may end or be suspended before they leave their blocks. Wait briefly, then stop for them."""
        with self._lock:
            blocks = {
                episode: episode.block for sharing in self.by_device.values() for episode in sharing if episode.block
            }
        here = threading.get_ident()
        slow = {episode: block for episode, block in blocks.items() if block.thread != here and not block.given_up}
        if not slow:
            return
        self._hooks.wait_until(lambda: all(block.left for block in slow.values()), LEAVE_GRACE)
        due: list[EpisodeState] = []
        with self._lock:
            for episode, block in slow.items():
                if not block.left and not block.given_up:
                    block.given_up = True
                    repeat, later = self.repeat(episode)
                    due += [repeat, *later]
        self._hooks.start(due)

    # The caller of these holds the lock.

    def opened(self, episode: EpisodeState) -> None:
        for earlier in self._sharing(episode):
            assert earlier.block is not None
            earlier.block.overtaken = True

    def closed(self, episode: EpisodeState) -> None:
        if episode.block is not None:
            episode.block.calls[episode] = None
            self.by_device.setdefault(self._device(episode), {})[episode] = None

    def repeat(self, episode: EpisodeState) -> tuple[EpisodeState, list[EpisodeState]]:
        """Make one more call of its ``stop`` due, and abort the episodes that have taken over its device.

        Returns the call's stand-in in the table of hooks, and those episodes. The caller starts their hooks.
        """
        assert episode.block is not None and episode.ending is not None
        later = []
        if episode.block.overtaken:
            later = [other for other in self._open.values() if self._device(other) == self._device(episode)]
            reason = f"because the driver of episode {episode.episode_id!r} left its block late, and stopped the device"
            self._abort(later, Abort(None, reason, fault=False))
        repeat = copy.copy(episode)
        repeat.repeats, repeat.ending = episode, episode.ending._replace(at=self._clock.now())
        self._hooks.closing[repeat] = episode.block.calls[repeat] = None
        return repeat, later

    def call_returned(self, episode: EpisodeState) -> bool:
        """Its hook or a repeated ``stop`` has returned. True if no other call for that device is under way."""
        if episode.block is None:
            return False
        episode.block.leave_by = min(episode.block.leave_by, self._clock.now() + LEAVE_GRACE)
        if episode.block.left and not self._busy(episode):
            sharing = self._sharing(episode)
            sharing.pop(episode, None)
            if not sharing:
                self.by_device.pop(self._device(episode), None)
        return self.being_stopped(episode) is None

    def being_stopped(self, episode: EpisodeState) -> EpisodeState | None:
        """An episode on the same device, for which a call is under way."""
        return next(filter(self._busy, self._sharing(episode)), None)

    def drivers_leave_by(self, episode: EpisodeState) -> float:
        """Until when it is worth waiting for earlier drivers of this device."""
        blocks = (earlier.block for earlier in self._sharing(episode))
        return max((block.leave_by for block in blocks if block and not block.left), default=-math.inf)

    def _busy(self, episode: EpisodeState) -> bool:
        return episode in self._hooks.in_hook or bool(episode.block and episode.block.calls)

    def _sharing(self, episode: EpisodeState) -> dict[EpisodeState, None]:
        return self.by_device.get(self._device(episode), {})

    def _device(self, episode: EpisodeState) -> Hashable:
        return "the only one" if self._one_device else episode.device

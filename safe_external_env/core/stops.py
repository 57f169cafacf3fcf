"""Keeps a late call of ``stop`` from switching off a device under a later episode that knows nothing of it.

``stop`` is called when its episode closes, and again when the driver leaves the block, which may be much later. So a
start on the same device waits for the calls that are under way, and briefly for the driver to leave. If that driver
takes longer, it is *late*, and its second call aborts whichever episode has the device by then, in any env of this
process. ``hooks.py`` makes the calls.
"""

from __future__ import annotations

import copy
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Callable

from .clock import Clock
from .devices import same_device
from .episode_state import Abort, Block, EpisodeState
from .hooks import Hooks

LEAVE_GRACE = 0.5  # How long a driver gets to leave its block, once the episode has closed and its hook has returned.

_of_every_env: weakref.WeakValueDictionary[int, Stops] = weakref.WeakValueDictionary()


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
        open_episodes: OrderedDict[str, EpisodeState],
        abort: Callable[[Sequence[EpisodeState], Abort], object],
        one_device: bool,
    ) -> None:
        self._lock, self._clock, self._hooks = lock, clock, hooks
        self._open, self._abort, self._one_device = open_episodes, abort, one_device
        self.unfinished: dict[EpisodeState, Block] = {}  # Until the driver has left, and every call has returned.
        _of_every_env[id(self)] = self

    def repeat_for_slow_drivers(self) -> bool:
        """The process may end or be suspended before they leave their blocks. Wait briefly, then stop for them.

        Returns whether it has started any call.
        """
        here = threading.get_ident()
        with self._lock:
            slow = {episode: block for episode, block in self.unfinished.items() if block.driver not in (None, here)}
        self._hooks.wait_until(lambda: all(block.late or block.driver is None for block in slow.values()), LEAVE_GRACE)
        due: list[EpisodeState] = []
        with self._lock:
            for episode, block in slow.items():
                if block.driver is not None:
                    block.late = True
                    repeat, later = self.repeat(episode)
                    due += [repeat, *later]
        self._hooks.start(due)
        return bool(due)

    def abort_in_other_envs(self, episode: EpisodeState) -> None:
        """If the driver is late, abort the episodes that have its ``stop`` there. The caller must not hold the lock."""
        block = episode.block
        if block is None or not block.late:
            return
        for reference in _of_every_env.valuerefs():  # A copy, since another thread may be building an env.
            other = reference()
            if other is not None and other is not self and other._open:
                with other._lock:
                    later = [each for each in other._open.values() if _same_stop(each, episode)]
                    other._abort(later, _stopped_by(episode))
                other._hooks.start(later)

    # The caller of these holds the lock.

    def closed(self, episode: EpisodeState) -> None:
        if episode.block is not None:
            episode.block.calls[episode] = None
            self.unfinished[episode] = episode.block

    def repeat(self, episode: EpisodeState) -> tuple[EpisodeState, list[EpisodeState]]:
        """Make one more call of its ``stop`` due, and abort the episodes that have taken over its device.

        ``Hooks`` keeps one call for each episode, so a copy of the episode stands for this one. Returns that copy, and
        the aborted episodes. The caller starts their hooks.
        """
        block, ending, now = episode.block, episode.ending, self._clock.now()
        assert block is not None and ending is not None
        block.late = block.late or now >= block.leave_by
        # Episodes that run side by side with one ``stop`` must not abort each other at every ordinary end.
        since = -math.inf if block.late else ending.at
        newer = takewhile(lambda other: (other.opened_at or 0.0) >= since, reversed(self._open.values()))
        later = [other for other in newer if self._share_a_device(other, episode)]
        self._abort(later, _stopped_by(episode))
        repeat = copy.copy(episode)
        repeat.repeats, repeat.ending = episode, ending._replace(at=now)
        self._hooks.closing[repeat] = block.calls[repeat] = None
        self.unfinished[episode] = block
        return repeat, later

    def call_returned(self, episode: EpisodeState) -> None:
        """Its hook, or a repeated ``stop``, has returned."""
        block = episode.block
        assert block is not None
        block.leave_by = min(block.leave_by, self._clock.now() + LEAVE_GRACE)
        if block.driver is None and not self._busy(episode):
            self.unfinished.pop(episode, None)

    def being_stopped(self, episode: EpisodeState) -> EpisodeState | None:
        """An episode on the same device, whose ``stop`` or hook is under way."""
        return next(filter(self._busy, self._on_the_device_of(episode)), None)

    def drivers_leave_by(self, episode: EpisodeState) -> float:
        """Until when it is worth waiting for earlier drivers of this device."""
        blocks = (self.unfinished[earlier] for earlier in self._on_the_device_of(episode))
        return max((block.leave_by for block in blocks if block.driver is not None), default=-math.inf)

    def _busy(self, episode: EpisodeState) -> bool:
        return episode in self._hooks.in_hook or bool(episode.block and episode.block.calls)

    def _on_the_device_of(self, episode: EpisodeState) -> list[EpisodeState]:
        return [earlier for earlier in self.unfinished if self._share_a_device(episode, earlier)]

    def _share_a_device(self, one: EpisodeState, other: EpisodeState) -> bool:
        return self._one_device or _same_stop(one, other)


def _same_stop(one: EpisodeState, other: EpisodeState) -> bool:
    return one.block is not None and other.block is not None and same_device(one.block.stop, other.block.stop)


def _stopped_by(episode: EpisodeState) -> Abort:
    reason = f"because the driver of episode {episode.episode_id!r} left its block late, and stopped the device"
    return Abort(None, reason, fault=False)

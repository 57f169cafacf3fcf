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
from .episode_state import Abort, Record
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
        open_episodes: Mapping[str, Record],
        abort: Callable[[Sequence[Record], Abort], object],
        one_device: bool,
    ) -> None:
        self._lock, self._clock, self._hooks = lock, clock, hooks
        self._open, self._abort, self._one_device = open_episodes, abort, one_device
        self.by_device: dict[Hashable, dict[Record, None]] = {}

    def repeat_for_slow_drivers(self) -> None:
        """The process may end or be suspended before they leave their blocks. Wait briefly, then stop for them."""
        with self._lock:
            blocks = {record: record.block for sharing in self.by_device.values() for record in sharing if record.block}
        here = threading.get_ident()
        slow = {record: block for record, block in blocks.items() if block.thread != here and not block.given_up}
        if not slow:
            return
        self._hooks.wait_until(lambda: all(block.left for block in slow.values()), LEAVE_GRACE)
        due: list[Record] = []
        with self._lock:
            for record, block in slow.items():
                if not block.left and not block.given_up:
                    block.given_up = True
                    repeat, later = self.repeat(record)
                    due += [repeat, *later]
        self._hooks.start(due)

    # The caller of these holds the lock.

    def opened(self, record: Record) -> None:
        for earlier in self._sharing(record):
            assert earlier.block is not None
            earlier.block.overtaken = True

    def closed(self, record: Record) -> None:
        if record.block is not None:
            record.block.calls[record] = None
            self.by_device.setdefault(self._device(record), {})[record] = None

    def repeat(self, record: Record) -> tuple[Record, list[Record]]:
        """Make one more call of its ``stop`` due, and abort the episodes that have taken over its device.

        Returns the call's stand-in in the table of hooks, and those episodes. The caller starts their hooks.
        """
        assert record.block is not None and record.ending is not None
        later = []
        if record.block.overtaken:
            later = [other for other in self._open.values() if self._device(other) == self._device(record)]
            reason = f"because the driver of episode {record.episode_id!r} left its block late, and stopped the device"
            self._abort(later, Abort(None, reason, fault=False))
        repeat = copy.copy(record)
        repeat.repeats, repeat.ending = record, record.ending._replace(at=self._clock.now())
        self._hooks.closing[repeat] = record.block.calls[repeat] = None
        return repeat, later

    def call_returned(self, record: Record) -> bool:
        """Its hook or a repeated ``stop`` has returned. True if no other call for that device is under way."""
        if record.block is None:
            return False
        record.block.leave_by = min(record.block.leave_by, self._clock.now() + LEAVE_GRACE)
        if record.block.left and not self._busy(record):
            sharing = self._sharing(record)
            sharing.pop(record, None)
            if not sharing:
                self.by_device.pop(self._device(record), None)
        return self.being_stopped(record) is None

    def being_stopped(self, record: Record) -> Record | None:
        """An episode on the same device, for which a call is under way."""
        return next(filter(self._busy, self._sharing(record)), None)

    def drivers_leave_by(self, record: Record) -> float:
        """Until when it is worth waiting for earlier drivers of this device."""
        blocks = (earlier.block for earlier in self._sharing(record))
        return max((block.leave_by for block in blocks if block and not block.left), default=-math.inf)

    def _busy(self, record: Record) -> bool:
        return record in self._hooks.in_hook or bool(record.block and record.block.calls)

    def _sharing(self, record: Record) -> dict[Record, None]:
        return self.by_device.get(self._device(record), {})

    def _device(self, record: Record) -> Hashable:
        return "the only one" if self._one_device else record.device

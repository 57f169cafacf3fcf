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
from collections.abc import Collection, Hashable
from functools import partial

from .records import Record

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
    """The closed episodes whose ``stop`` may still be called. The caller holds the lifecycle's lock.

    Args:
        one_device: Only one episode is open at a time, so all share a device, whatever their ``stop`` is.
        in_hook: The episodes whose ``stop`` and hook have not both returned.
    """

    def __init__(self, one_device: bool, in_hook: Collection[Record]) -> None:
        self._one_device = one_device
        self._in_hook = in_hook
        self.by_device: dict[Hashable, dict[Record, None]] = {}

    def opened(self, record: Record) -> None:
        for earlier in self._sharing(record):
            assert earlier.block is not None
            earlier.block.overtaken = True

    def closed(self, record: Record) -> None:
        if record.block is not None:
            record.block.calls[record] = None
            self.by_device.setdefault(self._device(record), {})[record] = None

    def repeat(self, record: Record, now: float) -> Record:
        """A stand-in for ``record`` in the table of hooks, for which only ``stop`` is called."""
        assert record.block is not None and record.ending is not None
        repeat = copy.copy(record)
        repeat.repeats, repeat.ending = record, record.ending._replace(at=now)
        return repeat

    def later_episodes(self, record: Record, open_episodes: Collection[Record]) -> list[Record]:
        """Those that have taken over its device."""
        if record.block is None or not record.block.overtaken:
            return []
        return [other for other in open_episodes if self._device(other) == self._device(record)]

    def call_returned(self, record: Record, now: float) -> bool:
        """Its hook or a repeated ``stop`` has returned. True if no other call for that device is under way."""
        if record.block is None:
            return False
        record.block.leave_by = min(record.block.leave_by, now + LEAVE_GRACE)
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

    def not_left(self) -> list[Record]:
        records = (record for sharing in self.by_device.values() for record in sharing)
        return [record for record in records if record.block and not record.block.left]

    def _busy(self, record: Record) -> bool:
        return record in self._in_hook or bool(record.block and record.block.calls)

    def _sharing(self, record: Record) -> dict[Record, None]:
        return self.by_device.get(self._device(record), {})

    def _device(self, record: Record) -> Hashable:
        return "the only one" if self._one_device else record.device

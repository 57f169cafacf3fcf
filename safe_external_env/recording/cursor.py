"""Collects the messages of one episode after another, from files in which episodes interleave."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from .index import IndexEntry, Position, Series

MAX_READ_AHEAD = 16 * 2**20  # Bytes of later episodes that are kept. Those that do not fit are unpacked again.

_OVERHEAD = 200  # About the memory that a message takes beside its data.
# Every step begins so. Parsing all of it would be wasted on those of other episodes.
_NUMBERS = re.compile(rb'\{"episode":(\d+),"step":(-?\d+)')


class StepMessage(NamedTuple):
    number: int
    timestamp: int
    data: bytes


class Cursor:
    """Goes through one writer's chunks. It is quickest when asked for episodes in their order."""

    def __init__(self, series: Series) -> None:
        self._files = series.files
        self._position = Position(0, 0)
        self._kept: dict[int, list[StepMessage]] = {}
        self._sizes: dict[int, int] = {}
        # For the keys from the first to before the second, ``_kept`` has every message before ``_position``.
        self._first_key: float = 0
        self._beyond_key: float = 0

    def messages(self, entry: IndexEntry) -> list[StepMessage]:
        key = entry.key
        if not self._first_key <= key < self._beyond_key or self._position < entry.start:
            self._position, self._beyond_key = entry.start, math.inf
            self._kept, self._sizes = {}, {}
        elif key > self._first_key:  # Some episodes were passed over.
            self._kept = {own: messages for own, messages in self._kept.items() if own >= key}
            self._sizes = {own: self._sizes[own] for own in self._kept}
        self._first_key = key
        while self._position < entry.end:
            self._read_chunk()
            self._drop_excess()
        self._first_key = key + 1
        self._sizes.pop(key, None)
        return self._kept.pop(key, [])

    def _read_chunk(self) -> None:
        file, byte = self._position
        chunk = self._files[file].next_chunk(int(byte))
        if chunk is None:
            self._position = Position(file + 1, 0)
            return
        messages, byte = chunk
        self._position = Position(file, byte)
        for message in messages:
            numbers = _NUMBERS.match(message.data)
            if numbers and self._first_key <= (key := int(numbers[1])) < self._beyond_key:
                self._kept.setdefault(key, []).append(StepMessage(int(numbers[2]), message.log_time, message.data))
                self._sizes[key] = self._sizes.get(key, 0) + len(message.data) + _OVERHEAD

    def _drop_excess(self) -> None:
        later = sorted(key for key in self._sizes if key > self._first_key)
        size = sum(self._sizes[key] for key in later)
        while size > MAX_READ_AHEAD:
            key = self._beyond_key = later.pop()
            size -= self._sizes.pop(key)
            del self._kept[key]

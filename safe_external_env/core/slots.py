"""The limit on episodes, and the line of starts that wait for it. The caller holds the lifecycle's lock."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from itertools import chain, islice

from ..errors import TooManyEpisodesError
from . import messages
from .records import Record
from .waiting import Waker


class Slots:
    """An episode holds one while it is open or closing. They are counted from those tables, so none can leak."""

    def __init__(self, limit: int | None, on_limit: str, open_: Mapping[str, Record], closing: Collection[Record]):
        self.limit = limit
        self.on_limit = on_limit
        self.line: OrderedDict[Record, Waker] = OrderedDict()
        self.rejected = 0
        self._open = open_
        self._closing = closing

    @property
    def free(self) -> int:
        return (self.limit or 0) - len(self._open) - len(self._closing)

    @property
    def spare(self) -> int:
        """How many will be left, or be lacking, once the hooks have returned and the line is served."""
        return self.free + len(self._closing) - len(self.line)

    def has_one_for(self, record: Record) -> bool:
        if record in self.line:
            return record in islice(self.line, self.free)
        return self.limit is None or self.free > len(self.line)

    def leave_line(self, record: Record) -> None:
        if self.line.pop(record, None) is not None:
            self.wake()

    def wake(self) -> None:
        # With no slot free, the first in line may still have something new to evict.
        for waker in islice(self.line.values(), max(self.free, 1)):
            waker()

    def reject(self, now: float) -> TooManyEpisodesError:
        self.rejected += 1
        holders = list(islice(chain(self._open.values(), self._closing), 10))
        held = len(self._open) + len(self._closing)
        return TooManyEpisodesError(messages.limit_reached(self.limit or 0, holders, held, len(self.line), now))

"""Collects the messages of one episode after another, from files in which episodes interleave."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .index import IndexEntry, Position, WriterFiles

if TYPE_CHECKING:
    from .input_file import StepBlock

MAX_READ_AHEAD = 16 * 2**20  # Bytes of later episodes that are kept. Those that do not fit are unpacked again.

_OVERHEAD = 200  # About the memory that a message takes beside its data.

StepMessage = tuple[int, bytes]  # Its timestamp and its JSON.


class StepReader:
    """Goes through one writer's blocks once, when it is asked for episodes in their order.

    It notes which episodes each block has. An abandoned episode stays open over countless blocks that have nothing of
    it, and without the notes, each such episode would have all of them unpacked again.
    """

    _key: int

    def __init__(self, writer_files: WriterFiles) -> None:
        self._files = writer_files.files
        self._begin_at(Position(0, 0))

    def messages(self, entry: IndexEntry) -> Iterator[StepMessage | None]:
        """In the files' order, with None wherever some of them may be gone."""
        if entry.key < self._key or not self._origin <= entry.start <= self._next:
            self._begin_at(entry.start)
        self._key = entry.key
        kept = self._take_kept(entry.key)
        gaps = self._gaps[bisect.bisect_left(self._gaps, entry.start) : bisect.bisect_right(self._gaps, entry.end)]
        for position in sorted([*self._positions.pop(entry.key, ()), *gaps]):
            if position in kept:
                yield from kept.pop(position)
            elif position.byte < 0:
                yield from self._gap_before(position.file, entry)
            else:
                yield from self._own(position.file, self._files[position.file].step_block(int(position.byte)))
        while self._next <= entry.end and self._next.file < len(self._files):
            yield from self._read_next(entry)
        self._key += 1

    def _begin_at(self, position: Position) -> None:
        # The notes are of the blocks from ``_origin`` to before ``_next``, and of the keys from ``_key`` on.
        self._origin = self._next = position
        self._key = 0
        self._positions: dict[int, list[Position]] = {}
        self._gaps: list[Position] = []  # Damaged blocks; and, at byte -1, files whose predecessor is gone.
        self._kept: dict[int, dict[Position, list[StepMessage]]] = {}
        self._kept_size = 0

    def _read_next(self, entry: IndexEntry) -> Iterator[StepMessage | None]:
        file, byte = self._next
        block = self._files[file].step_block(int(byte))
        if block is None:
            self._next = Position(file + 1, 0)
            if self._is_followed_by_a_gap(file):
                self._gaps.append(Position(file + 1, -1))
                if self._next <= entry.end:
                    yield from self._gap_before(file + 1, entry)
            return
        self._next, position = Position(file, block.end), Position(file, block.start)
        if block.steps is None:
            self._gaps.append(position)
        for key in block.steps or ():
            if key > self._key:
                self._positions.setdefault(key, []).append(position)
        yield from self._own(file, block)

    def _is_followed_by_a_gap(self, file: int) -> bool:
        if file + 1 == len(self._files):
            return False
        this, following = self._files[file : file + 2]
        expected = following.part - 1 if following.follows is None else following.follows
        return this.part != expected or not this.path.exists()

    def _gap_before(self, file: int, entry: IndexEntry) -> list[None]:
        """Without ``follows``, a failed write looks like a file that is gone. But its episodes list what they lost."""
        return [] if self._files[file].follows is None and "lost" in entry.facts else [None]

    def _own(self, file: int, block: StepBlock | None) -> list[StepMessage] | list[None]:
        """The block's messages of the present episode. Those of later ones are kept, as far as there is room."""
        if block is None or block.steps is None:
            return [None]
        position = Position(file, block.start)
        for key, messages in block.steps.items():
            if key > self._key and position not in self._kept.setdefault(key, {}):
                self._kept[key][position] = messages
                self._kept_size += _size(messages)
        if self._kept_size > MAX_READ_AHEAD:
            # First those that were passed over, and then those that will be asked for last.
            keys = sorted(self._kept, key=lambda key: (key < self._key, key))
            while self._kept_size > MAX_READ_AHEAD * 0.75:
                self._take_kept(keys.pop())
        return block.steps.get(self._key, [])

    def _take_kept(self, key: int) -> dict[Position, list[StepMessage]]:
        kept = self._kept.pop(key, {})
        self._kept_size -= sum(map(_size, kept.values()))
        return kept


def _size(messages: list[StepMessage]) -> int:
    return sum(len(data) + _OVERHEAD for _, data in messages)

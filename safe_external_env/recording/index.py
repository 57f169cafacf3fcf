"""Finds the episodes in a recording's files without unpacking their steps."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from . import json_values
from .layout import Layout

if TYPE_CHECKING:
    from .blocks import Contents
    from .input_file import InputFile

_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def to_datetime(timestamp: int) -> datetime:
    """Nanoseconds since 1970, in this machine's time zone."""
    return (_EPOCH + timedelta(microseconds=timestamp // 1000)).astimezone()


def to_timestamp(moment: datetime) -> int:
    """A ``moment`` without a zone is in this machine's."""
    return (moment.astimezone(timezone.utc) - _EPOCH) // timedelta(microseconds=1) * 1000


class Position(NamedTuple):
    """A place in a writer's files: the index of one, and a byte in it."""

    file: int
    byte: float


@dataclass(eq=False)
class IndexEntry:
    """What the episodes' channel says of one episode, and between which positions its steps are.

    Attributes:
        facts: The latest message about it.
        continued: It began in an earlier file than that of ``start``.
    """

    writer_files: WriterFiles
    facts: dict[str, Any]
    start: Position
    end: Position
    continued: bool

    @property
    def key(self) -> int:
        return int(self.facts["episode"])

    @property
    def id(self) -> Any:
        return json_values.restore_key(self.facts["id"])

    @property
    def rig(self) -> str | None:
        return self.facts.get("rig")

    @property
    def outcome(self) -> str | None:
        return self.facts.get("outcome")

    @property
    def began(self) -> int:
        """Nanoseconds since 1970."""
        return int(self.facts["began"])

    @property
    def ended(self) -> int:
        """When it closed. One that never did was open for as long as its last file went on."""
        if self.outcome is None:
            return self.writer_files.contents(self.end.file).last
        return self.began + round(float(self.facts["duration"]) * 1e9)


class WriterFiles:
    """The files of one writer, in order. Each begins by naming the episodes that are open, so it can be read alone."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        self.files = files
        self._contents: dict[int, Contents] = {}

    @property
    def layout(self) -> Layout:
        return self.files[0].layout

    def contents(self, file: int) -> Contents:
        if file not in self._contents:
            self._contents[file] = self.files[file].contents()
        return self._contents[file]

    def entries(self) -> Iterator[IndexEntry]:
        """In the order in which they began."""
        last_key, ends = -1, _EndFinder(self)
        for file in range(len(self.files)):
            new = [entry for entry in self.entries_in(file).values() if entry.key > last_key]
            ends.complete(new, file)
            for entry in new:
                last_key = entry.key
                yield entry

    def entries_between(self, first: int, last: int) -> list[IndexEntry]:
        """Those that were open at any time from ``first`` to ``last``. It reads only the files that they are in."""
        found: dict[int, IndexEntry] = {}
        ends = _EndFinder(self)
        for file in range(len(self.files)):
            if not self._covers(file, first, last):
                continue
            new = [e for e in self.entries_in(file).values() if e.key not in found and e.began <= last]
            new = [entry for entry in new if entry.outcome is None or entry.ended >= first]
            ends.complete(new, file)
            self._find_starts(new, file)
            found.update((entry.key, entry) for entry in new)
        return [entry for entry in found.values() if entry.ended >= first]

    def entries_in(self, file: int) -> dict[int, IndexEntry]:
        """What that file alone says, by key."""
        entries: dict[int, IndexEntry] = {}
        messages, timeline = self.files[file].episode_messages()
        for byte, facts in messages:
            entry = entries.get(facts["episode"])
            if entry is None:
                start = Position(file, min(byte, timeline.first_block(facts["began"])))
                entry = IndexEntry(self, facts, start, Position(file, math.inf), continued=True)
                entries[entry.key] = entry
            if "outcome" in facts:
                entry.facts = facts
                entry.end = Position(file, max(byte, timeline.last_block(entry.ended)))
            elif entry.outcome is None:
                entry.facts = facts
            if "outcome" not in facts and "continued" not in facts:
                entry.continued = False
        for entry in entries.values():
            if entry.continued:  # Or the block with its start is damaged.
                entry.start = Position(file, 0)
        return dict(sorted(entries.items()))

    def _covers(self, file: int, first: int, last: int) -> bool:
        """An episode may be open, and silent, between a file's last message and the next file's first."""
        contents, following = self.contents(file), self.files[file + 1 : file + 2]
        return contents.first <= last and max([contents.last, *(each.began for each in following)]) >= first

    def _find_starts(self, entries: list[IndexEntry], file: int) -> None:
        for earlier in reversed(range(file)):
            entries = [entry for entry in entries if entry.continued]
            if not entries:
                return
            there = self.entries_in(earlier)
            if there:
                entries = [entry for entry in entries if entry.key in there]
                for entry in entries:
                    entry.start, entry.continued = there[entry.key].start, there[entry.key].continued


class _EndFinder:
    """Follows episodes that are open at the end of a file through the later files, each of which it reads once."""

    def __init__(self, writer_files: WriterFiles) -> None:
        self._writer_files = writer_files
        self._next_file = 0
        self._latest: dict[int, IndexEntry] = {}  # Of the episodes that span files.
        self._still_open: set[int] = set()  # At the end of the file before ``_next_file``.

    def complete(self, entries: list[IndexEntry], file: int) -> None:
        """Give the ``entries`` of that file their last facts and their ends. Pass the files in their order."""
        unclosed = {entry.key: entry for entry in entries if entry.outcome is None}
        if self._next_file <= file:
            self._next_file, self._still_open = file + 1, set()
        if self._next_file == file + 1:
            self._still_open.update(unclosed)
        while self._next_file < len(self._writer_files.files) and not self._still_open.isdisjoint(unclosed):
            there = self._writer_files.entries_in(self._next_file)
            self._next_file += 1
            if there:  # Or else that file was cut short, and says nothing.
                self._latest.update((key, entry) for key, entry in there.items() if entry.continued)
                self._still_open = {key for key, entry in there.items() if entry.outcome is None}
        for key, entry in unclosed.items():
            latest = self._latest.pop(key, entry)
            entry.facts, entry.end = latest.facts, latest.end


class Index:
    """The episodes of all writers."""

    def __init__(self, files: Iterable[InputFile]) -> None:
        by_writer: dict[str, dict[int, InputFile]] = {}
        for file in files:
            parts = by_writer.setdefault(file.writer, {})
            # A copy may have been made while the file was written, or by a tool that left messages out.
            if file.part not in parts or file.contents().messages > parts[file.part].contents().messages:
                parts[file.part] = file
        self.writers = [WriterFiles([parts[part] for part in sorted(parts)]) for parts in by_writer.values()]

    def entries(self) -> Iterator[IndexEntry]:
        """Oldest first."""
        return heapq.merge(*(writer.entries() for writer in self.writers), key=lambda entry: entry.began)

    def entries_between(self, first: int, last: int) -> list[IndexEntry]:
        """Those that were open at any time from ``first`` to ``last``, oldest first."""
        found = [entry for writer in self.writers for entry in writer.entries_between(first, last)]
        return sorted(found, key=lambda entry: entry.began)

    def extent(self) -> tuple[datetime, datetime]:
        """Its first and last moments. It must not be empty."""
        contents = [writer.contents(file) for writer in self.writers for file in range(len(writer.files))]
        return to_datetime(min(each.first for each in contents)), to_datetime(max(each.last for each in contents))

    def describe_extent(self) -> str:
        if not self.writers:
            return "The recording is empty."
        began, ended = (moment.isoformat(" ", "seconds") for moment in self.extent())
        return f"The recording goes from {began} to {ended}."

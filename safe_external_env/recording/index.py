"""Finds the episodes in a recording's files without unpacking their steps."""

from __future__ import annotations

import functools
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from . import json_values
from .layout import Layout

if TYPE_CHECKING:
    from .files import InputFile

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

    series: Series
    facts: dict[str, Any]
    start: Position
    end: Position
    continued: bool

    @property
    def key(self) -> int:
        return int(self.facts["episode"])

    @property
    def id(self) -> Any:
        return json_values.restore(self.facts["id"])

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
            return self.series.ended(self.end.file)
        return self.began + round(float(self.facts["duration"]) * 1e9)


class Series:
    """The files of one writer, in order. Each begins by naming the episodes that are open, so it can be read alone."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        self.files = files
        self._ended: dict[int, int] = {}

    @property
    def layout(self) -> Layout:
        return _layout(self.files[0].spaces)

    def ended(self, file: int = -1) -> int:
        """The time of the last message in that file."""
        if file not in self._ended:
            self._ended[file] = self.files[file].ended()
        return self._ended[file]

    def entries(self) -> Iterator[IndexEntry]:
        """Oldest first."""
        last_key = -1
        for file in range(len(self.files)):
            new = [entry for entry in self._entries_in(file).values() if entry.key > last_key]
            self._find_ends(new, file)
            for entry in new:
                last_key = entry.key
                yield entry

    def entries_between(self, first: int, last: int) -> list[IndexEntry]:
        """Those that were open at any time from ``first`` to ``last``. It reads only the files that they are in."""
        found: dict[int, IndexEntry] = {}
        for file in range(len(self.files)):
            if not self._covers(file, first, last):
                continue
            new = [e for e in self._entries_in(file).values() if e.key not in found and e.began <= last]
            new = [entry for entry in new if entry.outcome is None or entry.ended >= first]
            self._find_ends(new, file)
            self._find_starts(new, file)
            found.update((entry.key, entry) for entry in new)
        return [entry for entry in found.values() if entry.ended >= first]

    def _covers(self, file: int, first: int, last: int) -> bool:
        began = self.files[file].began
        if began > last:
            return False
        if file + 1 == len(self.files):
            return self.ended(file) >= first
        next_began = self.files[file + 1].began
        return next_began >= first or next_began < began  # The second, if the machine's clock was set back.

    def _entries_in(self, file: int) -> dict[int, IndexEntry]:
        entries: dict[int, IndexEntry] = {}
        for byte, facts in self.files[file].episode_messages():
            entry = entries.get(facts["episode"])
            if entry is None:
                # If its first message is its close, the chunk with its start was damaged.
                start = Position(file, 0 if "outcome" in facts else byte)
                entry = IndexEntry(self, facts, start, Position(file, math.inf), facts.get("continued", False))
                entries[entry.key] = entry
            entry.facts = facts
            if "outcome" in facts:
                entry.end = Position(file, byte)
        return dict(sorted(entries.items()))

    def _find_ends(self, entries: list[IndexEntry], file: int) -> None:
        """Follow the episodes that are open at the end of ``file`` through the later ones."""
        for later in range(file + 1, len(self.files)):
            entries = [entry for entry in entries if entry.outcome is None]
            if not entries:
                return
            there = self._entries_in(later)
            if there:  # Or else that file was cut short, and says nothing.
                entries = [entry for entry in entries if entry.key in there]
                for entry in entries:
                    entry.facts, entry.end = there[entry.key].facts, there[entry.key].end

    def _find_starts(self, entries: list[IndexEntry], file: int) -> None:
        for earlier in reversed(range(file)):
            entries = [entry for entry in entries if entry.continued]
            if not entries:
                return
            there = self._entries_in(earlier)
            if there:
                entries = [entry for entry in entries if entry.key in there]
                for entry in entries:
                    entry.start, entry.continued = there[entry.key].start, there[entry.key].continued


class Index:
    """The episodes of all writers."""

    def __init__(self, files: Iterable[InputFile]) -> None:
        by_writer: dict[str, dict[int, InputFile]] = {}
        for file in files:
            parts = by_writer.setdefault(file.writer, {})
            # Of a file and its copy, the larger: the copy may have been made while the file was being written.
            if file.part not in parts or file.size > parts[file.part].size:
                parts[file.part] = file
        self.series = [Series([parts[part] for part in sorted(parts)]) for parts in by_writer.values()]

    def entries(self) -> Iterator[IndexEntry]:
        """Oldest first."""
        return heapq.merge(*(series.entries() for series in self.series), key=lambda entry: entry.began)

    def entries_between(self, first: int, last: int) -> list[IndexEntry]:
        """Those that were open at any time from ``first`` to ``last``, oldest first."""
        found = [entry for series in self.series for entry in series.entries_between(first, last)]
        return sorted(found, key=lambda entry: entry.began)

    def extent(self) -> tuple[datetime, datetime]:
        """Its first and last moments. It must not be empty."""
        began = min(file.began for series in self.series for file in series.files)
        return to_datetime(began), to_datetime(max(series.ended() for series in self.series))

    def describe_extent(self) -> str:
        if not self.series:
            return "The recording is empty."
        began, ended = (moment.isoformat(" ", "seconds") for moment in self.extent())
        return f"The recording goes from {began} to {ended}."


@functools.lru_cache(maxsize=8)
def _layout(spaces: str) -> Layout:
    return Layout(json_values.restore(json.loads(spaces)))

"""The steps that the next batch will hold, oldest first."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from .tracks import Track

MAX_EARLIER_STEPS = 100_000  # Of one episode, for the ``prev_episode_chunks`` of ``on_episode_end``.


class _Entry:
    __slots__ = ("chunk", "steps", "track")

    def __init__(self, track: Track) -> None:
        self.track = track
        self.steps = 0
        self.chunk: Any = None  # None while the steps are in the track's live chunk.


class Backlog:
    """Not thread-safe: the server's lock guards it."""

    def __init__(self, lookback: int, remember_chunks: bool) -> None:
        self._lookback = lookback
        self._remember_chunks = remember_chunks
        self._entries: OrderedDict[_Entry, None] = OrderedDict()
        self._live: dict[Track, _Entry] = {}
        self._finished: OrderedDict[_Entry, None] = OrderedDict()  # The entries that hold an ending.
        self._finished_steps = 0
        self.steps = 0
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def episodes(self) -> int:
        return len(self._finished)

    def add(self, track: Track, steps: int) -> int:
        """Count steps that were written to the track. Returns how many its live chunk now has."""
        track.uncounted += steps
        if not track.has_rows:
            return 0
        entry = self._live.get(track)
        if entry is None:
            entry = self._live[track] = _Entry(track)
            self._entries[entry] = None
        entry.steps += track.uncounted
        self.steps += track.uncounted
        track.uncounted = 0
        return entry.steps

    def seal(self, track: Track) -> None:
        """Cut the track's live chunk. One that was never counted here is let go."""
        chunk = track.cut(self._lookback)
        entry = self._live.pop(track, None)
        if entry is None:
            return
        entry.chunk = chunk
        if chunk.is_done:
            self._finished[entry] = None
            self._finished_steps += entry.steps
        elif self._remember_chunks and track.length <= MAX_EARLIER_STEPS:
            track.earlier_chunks.append(chunk)

    def pop(self, *, finished_only: bool) -> Any:
        """The oldest chunk, or the oldest that is done; None if there is none."""
        entry = next(iter(self._finished if finished_only else self._entries), None)
        if entry is None:
            return None
        self._remove(entry)
        if entry.track.gaps:  # A replay buffer joins chunks of one id, and these do not follow on.
            _rename(entry.chunk, f"-{entry.track.gaps}")
        return entry.chunk

    def trim(self, limit: int, *, finished_only: bool) -> None:
        """Drop the oldest chunks until ``limit`` steps are left, or only one episode is."""
        if finished_only:
            while self._finished_steps > limit and len(self._finished) > 1:
                self._drop(next(iter(self._finished)))
        else:
            while self.steps > limit:
                self._drop(next(iter(self._entries)))

    def forget(self, track: Track) -> None:
        """Give up the track's live chunk, without touching it."""
        entry = self._live.pop(track, None)
        if entry is not None:
            del self._entries[entry]
            self.steps -= entry.steps
            self.dropped += entry.steps

    def clear(self) -> None:
        while self._entries:
            self._remove(next(iter(self._entries)))

    def _drop(self, entry: _Entry) -> None:
        self._remove(entry)
        self.dropped += entry.steps
        entry.track.gaps += 1

    def _remove(self, entry: _Entry) -> None:
        if entry.chunk is None:
            self.seal(entry.track)
        del self._entries[entry]
        self.steps -= entry.steps
        if entry in self._finished:
            del self._finished[entry]
            self._finished_steps -= entry.steps


def _rename(chunk: Any, suffix: str) -> None:
    chunk.id_ += suffix
    for agent in getattr(chunk, "agent_episodes", {}).values():
        agent.id_ += suffix
        agent.multi_agent_episode_id = chunk.id_

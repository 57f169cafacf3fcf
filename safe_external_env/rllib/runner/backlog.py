"""The steps that the next batch will hold, oldest first."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from .joining import Sequel
from .tracks import Track


class _Entry:
    __slots__ = ("breaks", "chunk", "nbytes", "start", "steps", "track")

    def __init__(self, track: Track) -> None:
        self.track = track
        self.start = track.length
        self.steps = self.nbytes = 0
        self.chunk: Any = None  # None while the steps are in the track's live chunk.
        self.breaks = False


class Backlog:
    """Not thread-safe: the server's lock guards it."""

    def __init__(self, lookback: int, max_bytes: int, remember_chunks: bool) -> None:
        self._lookback = lookback
        self._max_bytes = max_bytes
        self._remember_chunks = remember_chunks  # For the ``prev_episode_chunks`` of ``on_episode_end``.
        self._entries: OrderedDict[_Entry, None] = OrderedDict()
        self._live: dict[Track, _Entry] = {}
        self._finished: OrderedDict[_Entry, None] = OrderedDict()  # The entries that hold an ending.
        self._bytes = self._finished_steps = self._finished_bytes = 0
        self._last_batch: list[tuple[Track, int]] = []
        self.steps = 0
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def episodes(self) -> int:
        return len(self._finished)

    def add(self, track: Track, steps: int) -> None:
        """Count steps that were written to the track."""
        track.uncounted += steps
        if not track.has_rows:
            return
        entry = self._live.get(track)
        if entry is None:
            entry = self._live[track] = _Entry(track)
            self._entries[entry] = None
        entry.steps += track.uncounted
        self.steps += track.uncounted
        track.uncounted = 0
        self._bytes += track.nbytes - entry.nbytes
        entry.nbytes = track.nbytes

    def seal(self, track: Track, *, truncate: bool = False) -> None:
        """Cut the track's live chunk. One that was never counted here is let go.

        With ``truncate`` it ends an episode, and what follows will be another.
        """
        breaks, chunk = track.breaks, track.cut(self._lookback)
        entry = self._live.pop(track, None)
        if entry is None:
            return
        entry.chunk, entry.breaks = chunk, breaks
        if self._remember_chunks and not chunk.is_done:
            track.earlier_chunks.append((chunk, entry.nbytes))
            track.earlier_bytes += entry.nbytes
            while track.earlier_bytes > self._max_bytes:
                track.earlier_bytes -= track.earlier_chunks.popleft()[1]
        if truncate:
            track.breaks = True
            for own in (chunk, *getattr(chunk, "agent_episodes", {}).values()):
                own.is_truncated = not own.is_terminated
        if chunk.is_done:
            self._finished[entry] = None
            self._finished_steps += entry.steps
            self._finished_bytes += entry.nbytes

    def begin_batch(self) -> None:
        self._last_batch = []

    def pop(self, *, finished_only: bool) -> Any:
        """The oldest chunk, or the oldest that is done; None if there is none."""
        entry = next(iter(self._finished if finished_only else self._entries), None)
        if entry is None:
            return None
        self._remove(entry)
        track, chunk = entry.track, entry.chunk
        self._last_batch.append((track, entry.steps))
        if entry.breaks or entry.start != track.delivered:
            track.sequel = Sequel(chunk)
        track.delivered = entry.start + len(chunk)
        if track.sequel:
            track.sequel.adopt(chunk)
        return chunk

    def lose_last_batch(self) -> None:
        """What was popped since ``begin_batch`` has reached nobody."""
        lost, self._last_batch = self._last_batch, []
        for track, steps in lost:
            track.delivered = None
            self.dropped += steps

    def trim(self, limit: int, *, finished_only: bool) -> None:
        """Drop the oldest chunks until ``limit`` steps and the most bytes are left, or only one episode is."""
        if finished_only:
            while len(self._finished) > 1 and (self._finished_steps > limit or self._finished_bytes > self._max_bytes):
                self._drop(next(iter(self._finished)))
        else:
            while self.steps > limit or self._bytes > self._max_bytes:
                self._drop(next(iter(self._entries)))

    def forget(self, track: Track) -> None:
        """Give up the track's live chunk, without touching it."""
        entry = self._live.pop(track, None)
        if entry is not None:
            del self._entries[entry]
            self.steps -= entry.steps
            self._bytes -= entry.nbytes
            self.dropped += entry.steps

    def forget_all(self) -> None:
        """Give up everything, without trusting the state that an interrupt has left."""
        self.dropped += sum(entry.steps for entry in self._entries)
        self._entries, self._live, self._finished = OrderedDict(), {}, OrderedDict()
        self.steps = self._bytes = self._finished_steps = self._finished_bytes = 0

    def clear(self) -> int:
        """Let every chunk go. Returns how many of their steps were meant for training."""
        steps = sum(entry.steps for entry in self._entries if entry.track.record.training_enabled)
        while self._entries:
            self._remove(next(iter(self._entries)))
        return steps

    def _drop(self, entry: _Entry) -> None:
        self._remove(entry)
        self.dropped += entry.steps
        track = entry.track
        if any(chunk is entry.chunk for chunk, _ in track.earlier_chunks):
            chunk = None
            while chunk is not entry.chunk:  # With those before it, so that the rest follow on.
                chunk, nbytes = track.earlier_chunks.popleft()
                track.earlier_bytes -= nbytes

    def _remove(self, entry: _Entry) -> None:
        if entry.chunk is None:
            self.seal(entry.track)
        del self._entries[entry]
        self.steps -= entry.steps
        self._bytes -= entry.nbytes
        if entry in self._finished:
            del self._finished[entry]
            self._finished_steps -= entry.steps
            self._finished_bytes -= entry.nbytes

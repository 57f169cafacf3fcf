"""The steps that the next batch will hold, oldest first.

They are kept in chunks. A chunk is an RLlib episode object with some consecutive steps of one episode. Each open
episode has one live chunk, which its builder still writes to; every other chunk has been cut.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from .builders import EpisodeBuilder
from .gaps import Renumbering


class _BacklogEntry:
    """One chunk's place in the backlog."""

    def __init__(self, builder: EpisodeBuilder) -> None:
        self.builder = builder
        self.start = builder.length  # The episode's steps before this chunk.
        self.steps = 0
        self.nbytes = 0
        self.chunk: Any = None  # None while the steps are in the builder's live chunk.
        self.starts_anew = False  # As the builder's was when the chunk was cut.


class Backlog:
    """Not thread-safe: the collector's lock guards it.

    Attributes:
        steps: How many it holds.
        dropped: How many steps so far were meant for training, and reached no batch.
    """

    def __init__(self, lookback: int, max_bytes: int, remember_chunks: bool) -> None:
        self._lookback = lookback
        self._max_bytes = max_bytes
        self._remember_chunks = remember_chunks  # For the ``prev_episode_chunks`` of ``on_episode_end``.
        self._entries: OrderedDict[_BacklogEntry, None] = OrderedDict()
        self._live: dict[EpisodeBuilder, _BacklogEntry] = {}
        self._finished: OrderedDict[_BacklogEntry, None] = OrderedDict()  # The entries that hold an ending.
        self._bytes = 0
        self._finished_steps = 0
        self._finished_bytes = 0
        self._last_batch: list[tuple[EpisodeBuilder, int]] = []  # Each chunk's builder and steps.
        self.steps = 0
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def episodes(self) -> int:
        """How many finished episodes it holds."""
        return len(self._finished)

    def add(self, builder: EpisodeBuilder, steps: int) -> None:
        """Count steps that were written to the builder."""
        builder.uncounted_steps += steps
        if not builder.has_rows:  # With several agents: none has completed an action yet.
            return
        entry = self._live.get(builder)
        if entry is None:
            entry = self._live[builder] = _BacklogEntry(builder)
            self._entries[entry] = None
        entry.steps += builder.uncounted_steps
        self.steps += builder.uncounted_steps
        builder.uncounted_steps = 0
        self._bytes += builder.nbytes - entry.nbytes
        entry.nbytes = builder.nbytes

    def cut(self, builder: EpisodeBuilder, *, truncate: bool = False) -> None:
        """Cut the builder's live chunk. One that was never added here is discarded.

        With ``truncate`` it ends an episode, and what follows will be another.
        """
        starts_anew = builder.starts_anew  # Before the cut, which resets it.
        chunk = builder.cut(self._lookback)
        entry = self._live.pop(builder, None)
        if entry is None:
            return
        entry.chunk, entry.starts_anew = chunk, starts_anew
        if self._remember_chunks and not chunk.is_done:
            builder.earlier_chunks.append((chunk, entry.nbytes))
            builder.earlier_bytes += entry.nbytes
            while builder.earlier_bytes > self._max_bytes:
                builder.earlier_bytes -= builder.earlier_chunks.popleft()[1]
        if truncate:
            builder.starts_anew = True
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
        builder, chunk = entry.builder, entry.chunk
        self._last_batch.append((builder, entry.steps))
        if entry.starts_anew or entry.start != builder.delivered_steps:  # It does not follow on from the last.
            builder.renumbering = Renumbering(chunk)
        builder.delivered_steps = entry.start + len(chunk)
        if builder.renumbering:
            builder.renumbering.apply(chunk)
        return chunk

    def lose_last_batch(self) -> None:
        """What was popped since ``begin_batch`` has reached nobody."""
        lost, self._last_batch = self._last_batch, []
        for builder, steps in lost:
            builder.delivered_steps = None
            self.dropped += steps

    def trim(self, limit: int, *, finished_only: bool) -> None:
        """Drop the oldest chunks until ``limit`` steps and the most bytes are left, or only one episode is."""
        if finished_only:
            while len(self._finished) > 1 and (self._finished_steps > limit or self._finished_bytes > self._max_bytes):
                self._drop(next(iter(self._finished)))
        else:
            while self.steps > limit or self._bytes > self._max_bytes:
                self._drop(next(iter(self._entries)))

    def discard_live_chunk(self, builder: EpisodeBuilder) -> None:
        """Count its steps as dropped, without touching a chunk that may be half written."""
        entry = self._live.pop(builder, None)
        if entry is not None:
            del self._entries[entry]
            self.steps -= entry.steps
            self._bytes -= entry.nbytes
            self.dropped += entry.steps

    def discard_everything(self) -> None:
        """Count all steps as dropped, without trusting the state that an interrupt has left."""
        self.dropped += sum(entry.steps for entry in self._entries)
        self._entries, self._live, self._finished = OrderedDict(), {}, OrderedDict()
        self.steps = self._bytes = self._finished_steps = self._finished_bytes = 0

    def clear(self) -> int:
        """Discard every chunk. Returns how many of their steps were meant for training."""
        steps = sum(entry.steps for entry in self._entries if entry.builder.state.training_enabled)
        while self._entries:
            self._remove(next(iter(self._entries)))
        return steps

    def _drop(self, entry: _BacklogEntry) -> None:
        self._remove(entry)
        self.dropped += entry.steps
        builder = entry.builder
        if any(chunk is entry.chunk for chunk, _ in builder.earlier_chunks):
            chunk = None
            while chunk is not entry.chunk:  # Forget those before it too, or ``prev_episode_chunks`` would have a gap.
                chunk, nbytes = builder.earlier_chunks.popleft()
                builder.earlier_bytes -= nbytes

    def _remove(self, entry: _BacklogEntry) -> None:
        if entry.chunk is None:
            self.cut(entry.builder)
        del self._entries[entry]
        self.steps -= entry.steps
        self._bytes -= entry.nbytes
        if entry in self._finished:
            del self._finished[entry]
            self._finished_steps -= entry.steps
            self._finished_bytes -= entry.nbytes

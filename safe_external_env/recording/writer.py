"""The thread that writes one env's events to disk, and the count of those that it could not."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
import uuid
from collections import deque
from functools import partial
from pathlib import Path

from ..core.clock import Clock, Signal, wait_for_event
from ..core.lifecycle import Lifecycle
from ..core.threads import start_thread
from .batch import Batch
from .events import Boundary, LiveEpisode, StepPart
from .layout import Layout
from .output_file import FileIdentity, OutputFile
from .pacing import Pacer
from .quota import Quota
from .syncer import Syncer

MAX_BACKLOG = 128 * 2**20  # Bytes that may wait for a slow disk. Beyond them, new steps are lost.
WRITE_EVERY = 0.25  # Seconds. It bounds what SIGKILL can take.
CLOSE_WAIT = 2.0  # Seconds that closing the env waits for the disk.

_LARGEST_BATCH = 4 * 2**20
_GATHER = 0.02  # Seconds between looks at the queue. Waking for each event would cost more than writing it.
_EVENTS_AT_ONCE = 12  # Between two looks at the clock.
_WARN_EVERY = 60.0
_RETRY_EVERY = 1.0  # Seconds between tries at what has failed: starting the thread, or writing an episode's close.


class BackgroundWriter:
    """The listener calls ``put_part`` and ``put_boundary``, one call at a time, and neither ever waits."""

    def __init__(self, lifecycle: Lifecycle, folder: Path, quota: Quota, layout: Layout) -> None:
        self._lifecycle = lifecycle
        self._folder = folder
        self._quota = quota
        self._layout = layout
        self._clock = Clock()  # Real time, also where the env's clock is a test's.
        self._queue: deque[StepPart | Boundary] = deque()
        self._bytes_put = self._bytes_taken = 0  # Each has one thread that adds to it, so they need no lock.
        self._dropping = False
        self._wake = Signal()
        self._idle = False
        self._process: int | None = None  # The one in which the thread was started.
        self._tried_to_start_at = -math.inf
        self._stopping = False
        self._finished = threading.Event()
        self._closing_lock = threading.RLock()
        self._overdue: int | None = None  # Steps that ``wait`` counted as unrecorded, though they may yet be written.
        self._warned_at = -math.inf

        # Only for the thread.
        self._batch = Batch(layout, self.lose)
        self._syncer = Syncer(self._warn_of_sync)
        self._pacer = Pacer(lambda: self._bytes_put)
        self._id = uuid.uuid4().hex[:12]
        self._files_begun = 0
        self._last_part_written = 0  # A file whose first write fails uses up a number, and is not kept.
        self._file: OutputFile | None = None

    @property
    def busy(self) -> bool:
        """Whether the thread is running. In a forked child it is not."""
        return self._process == os.getpid() and not self._finished.is_set()

    def put_part(self, part: StepPart) -> None:
        if self._backlog_is_full():
            self.lose(part.episode, part.number, "the disk does not keep up")
        else:
            self._put(part)

    def put_boundary(self, boundary: Boundary) -> None:
        # The close of an episode that the files will know of is always kept. There are only so many of those.
        if boundary.episode.queued or not self._backlog_is_full():
            self._put(boundary)

    def lose(self, episode: LiveEpisode, number: int, cause: str) -> None:
        """Give up the whole step, since one without its reward would be trained on as if that were 0."""
        episode.losses.add(number)
        self.count_losses(episode)
        self._warn(cause)

    def count_losses(self, episode: LiveEpisode) -> None:
        steps = episode.losses.take_uncounted(episode.steps)
        if steps:
            self._lifecycle.count("unrecorded_steps", steps)

    def stop(self) -> None:
        """Have the thread write what is left, and end."""
        self._stopping = True
        self._wake.put()

    def wait(self) -> None:
        """After ``stop``. Steps that are not written in time count as unrecorded, until they are."""
        if self._process is None and self._queue:
            self._start()
            if self._process is None:
                self._count_overdue("no thread could be started to write them")
        if self.busy and self._overdue is None and not wait_for_event(self._finished, CLOSE_WAIT):
            self._count_overdue(f"the disk took over {CLOSE_WAIT:g} s at the close")

    def _count_overdue(self, cause: str) -> None:
        with self._closing_lock:
            if self._finished.is_set() or self._overdue is not None:
                return
            steps = {(event.episode, event.number) for event in self._queue.copy() if isinstance(event, StepPart)}
            steps.update(self._batch.step_numbers())
            self._overdue = sum(0 <= number < own.steps and number not in own.losses for own, number in steps)
            self._lifecycle.count("unrecorded_steps", self._overdue)
        if self._overdue:  # Otherwise all is written, and only the last sync is slow.
            self._lifecycle.notices.rationed("recording", self._warning(cause))

    def _backlog_is_full(self) -> bool:
        """Once full, it stays so until half is written. Or else a slow disk would leave countless small gaps."""
        bound = MAX_BACKLOG / 2 if self._dropping else MAX_BACKLOG
        self._dropping = self._bytes_put - self._bytes_taken > bound
        return self._dropping

    def _put(self, event: StepPart | Boundary) -> None:
        event.episode.queued = True
        self._bytes_put += event.size
        self._queue.append(event)
        if self._process is None:
            if self._clock.now() >= self._tried_to_start_at + _RETRY_EVERY:
                self._start()
        elif self._idle:
            self._wake.put()

    def _start(self) -> None:
        """One try, since the driver waits for it. If the system has no thread to give, a later event tries again."""
        self._process, self._tried_to_start_at = os.getpid(), self._clock.now()
        try:
            start_thread(self._run, "recorder", tries=1)
        except RuntimeError:
            self._process = None

    def _warn(self, cause: str) -> None:
        now = self._clock.now()
        if now - self._warned_at < _WARN_EVERY:
            return
        self._warned_at = now
        # On a thread of its own: the caller may hold the core's lock, and the writer may be stuck on the disk.
        with contextlib.suppress(RuntimeError):
            warn = partial(self._lifecycle.notices.rationed, "recording", self._warning(cause))
            start_thread(warn, "recorder-warning", tries=1)

    def _warn_of_sync(self, error: OSError) -> None:
        text = f"The disk did not confirm that it has stored the recording in {str(self._folder)!r}: {error}."
        self._lifecycle.notices.rationed("recording's sync", f"{text} A power cut may lose it. Check the disk.")

    def _warning(self, cause: str) -> str:
        return (
            f"Steps are missing from the recording in {str(self._folder)!r}: {cause}. The driver goes on, and "
            "episode_stats().unrecorded_steps counts them."
        )

    # The thread

    def _run(self) -> None:
        try:
            while not self._stopping or self._queue:  # In this order, or it could miss a last event before the stop.
                if self._queue:
                    self._gather()
                    self._write()
                else:
                    self._sleep_until_needed()
                    self._retry_endings()
            if self._file is not None:
                self._file.finish()
        finally:
            self._syncer.finish()
            with self._closing_lock:
                if self._overdue:
                    self._lifecycle.count("unrecorded_steps", -self._overdue)
                self._finished.set()

    def _sleep_until_needed(self) -> None:
        self._idle = True  # Before the look at the queue, or an event could come between the two and wake nobody.
        if not self._queue:
            self._clock.wait(self._wake, self._clock.now() + _RETRY_EVERY if self._batch.owes_endings else None)
        self._idle = False
        self._pacer.restart()

    def _retry_endings(self) -> None:
        """They would go with the next event. But after the night's last abort, none may come."""
        if self._batch.owes_endings and not self._queue:
            self._batch.add_owed_endings()
            self._write()

    def _gather(self) -> None:
        """Move events from the queue to the batch, until that is due to be written."""
        due, largest = self._clock.now() + WRITE_EVERY, min(_LARGEST_BATCH, self._quota.file_size)
        while True:
            self._take_a_few()
            if self._batch.size >= largest or self._clock.now() >= due:
                return
            if self._queue:
                self._pacer.pause_if_due()
            elif self._stopping:
                return
            else:
                time.sleep(_GATHER)
                self._pacer.restart()

    def _take_a_few(self) -> None:
        queue = self._queue
        for _ in range(min(len(queue), _EVENTS_AT_ONCE)):
            event = queue[0]  # It is removed last, so that ``wait`` finds it in the queue or in the batch.
            self._batch.add(event)
            queue.popleft()
            self._bytes_taken += event.size

    def _write(self) -> None:
        batch = self._batch
        batch.encode_rest(self._pacer.pause_if_due)
        try:
            self._write_to_some_file()
        except Exception as error:
            for episode, number in batch.step_numbers():
                self.lose(episode, number, f"a write failed ({error})")
            batch.clear(written=False)
        else:
            self._pacer.pause_if_due()  # Freeing a batch takes a while too.
            batch.clear(written=True)
        if self._file is not None and self._file.full:
            self._file.finish()
            self._file = None

    def _write_to_some_file(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # Someone may have moved the file away, and a new one will do.
                return self._write_to(self._file, new=False)
        assert self._batch.first_timestamp is not None
        self._files_begun += 1
        identity = FileIdentity(self._id, self._files_begun, self._last_part_written, self._batch.first_timestamp)
        self._pacer.wait_for_a_step()
        self._file = OutputFile(self._folder, self._quota, self._syncer, self._pacer, self._layout, identity)
        self._write_to(self._file, new=True)
        self._last_part_written = identity.part

    def _write_to(self, file: OutputFile, new: bool) -> None:
        batch = self._batch
        try:
            file.write(batch.starts(new), batch.steps(), batch.ends())
        except Exception:
            file.abandon()
            self._file = None
            raise

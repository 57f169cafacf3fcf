"""Has the system store what was written, so that a power cut takes only the last few seconds."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import Callable

from ..core.threads import Running, start_thread

SYNC_EVERY = 2.0  # Seconds. With the writer's own delay and a slow disk's, a power cut takes at most 5.


class Syncer:
    """It has a thread of its own. A sync may take seconds, in which the writer would hold steps back, or lose them.

    Only the writer's thread calls it.
    """

    def __init__(self, warn: Callable[[OSError], None]) -> None:
        self._warn = warn
        self._lock = threading.Lock()
        self._unsynced: dict[Path, bool] = {}  # With True if the file is new.
        self._stopping = threading.Event()
        self._thread: Running | None = None

    def add(self, path: Path, new: bool) -> None:
        """Something has been written to ``path``."""
        with self._lock:
            self._unsynced[path] = new or self._unsynced.get(path, False)
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # The system has no thread to give. The next write tries again.
                self._thread = start_thread(self._run, "recorder-sync", tries=1)

    def finish(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()
        self._sync_all()

    def _run(self) -> None:
        while not self._stopping.wait(SYNC_EVERY):
            self._sync_all()

    def _sync_all(self) -> None:
        with self._lock:
            unsynced, self._unsynced = self._unsynced, {}
        for path, new in unsynced.items():
            try:
                _sync(path, os.O_WRONLY)
            except FileNotFoundError:  # The recorder's bound has deleted it, or someone has moved it away.
                continue
            except OSError as error:
                self._warn(error)
            # A new file is found after a power cut only if its name is stored too, and that of a new folder.
            for folder in (path.parent, path.parent.parent) if new else ():
                with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder.
                    _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

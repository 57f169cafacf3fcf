"""Keeps one recorder's files within its ``max_bytes``."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from pathlib import Path

LARGEST_FILE = 256 * 2**20
_SMALLEST_FILE = 4096
_FILES_IN_BOUND = 8  # So deleting a file frees about an eighth of the bound.


class Quota:
    """Each env that shares the recorder has a writer's thread, and any of those may call this."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sizes: dict[Path, int] = {}  # Of the files that are being written.
        self._finished: OrderedDict[Path, int] = OrderedDict()  # Oldest first.

    @property
    def file_size(self) -> int:
        """When a writer begins its next file. Open files cannot be deleted, so the more there are, the smaller."""
        if self._max_bytes is None:
            return LARGEST_FILE
        share = self._max_bytes // (_FILES_IN_BOUND * max(len(self._sizes), 1))
        return min(LARGEST_FILE, max(_SMALLEST_FILE, share))

    def make_room(self, path: Path, size: int) -> None:
        """Delete the oldest finished files until ``path`` can grow to ``size``."""
        if self._max_bytes is None:
            return
        with self._lock:
            self._sizes[path] = size
            excess = sum(self._sizes.values()) + sum(self._finished.values()) - self._max_bytes
            for oldest in list(self._finished):
                if excess <= 0:
                    break
                # On Windows, a file that someone is reading cannot be deleted. It goes at a later call.
                with contextlib.suppress(OSError):
                    oldest.unlink(missing_ok=True)
                    excess -= self._finished.pop(oldest)

    def finished(self, path: Path, size: int) -> None:
        """Nothing more will be written to ``path``, so it may be deleted."""
        if self._max_bytes is None:
            return
        with self._lock:
            self._sizes.pop(path, None)
            if size:
                self._finished[path] = size

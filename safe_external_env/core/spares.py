"""Threads that are started ahead of need, for Python 3.12, which starts none once the process is exiting."""

from __future__ import annotations

import os
import queue
import sys
import threading
from typing import Callable, Optional

Inbox = queue.SimpleQueue[Optional[Callable[[], object]]]

COUNT = 16 if sys.version_info[:2] == (3, 12) else 0


class Spares:
    """Takes no lock, since a signal handler calls ``lend``. The caller keeps ``hire`` and ``dismiss`` apart."""

    def __init__(self) -> None:
        self._all: list[Inbox] = []
        self._idle: list[Inbox] = []

    def hire(self) -> None:
        while len(self._all) < COUNT:
            inbox = Inbox()
            thread = threading.Thread(target=_serve, args=(inbox, self._idle), name="safe_external_env-spare")
            thread.daemon = True
            try:
                thread.start()
            except (RuntimeError, MemoryError):
                return
            self._all.append(inbox)
            self._idle.append(inbox)

    def dismiss(self) -> None:
        if threading.main_thread().is_alive():  # Afterwards they could not be replaced.
            inboxes, self._all, self._idle = self._all, [], []
            for inbox in inboxes:
                inbox.put(None)

    def lend(self, job: Callable[[], object], refusal: BaseException) -> bool:
        """Run ``job`` on a spare, if the exit is why its own thread was refused. False if none is free."""
        if "shutdown" not in str(refusal):
            return False
        try:
            self._idle.pop().put(job)
        except IndexError:
            return False
        return True


def _serve(inbox: Inbox, idle: list[Inbox]) -> None:
    while job := inbox.get():
        job()
        idle.append(inbox)


spares = Spares()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=spares.dismiss)

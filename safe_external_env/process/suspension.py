"""Ctrl-Z: makes the devices safe, and then lets the signal suspend the process."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from contextlib import AbstractContextManager
from typing import Callable

from ..core.threads import start_thread

_SIGNALS = [signal.SIGTSTP, signal.SIGCONT] if os.name == "posix" else []

# What signal.signal does, which only the main thread may call. It returns the handler that it replaces.
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class Suspension:
    """Takes SIGTSTP, unless something else handles it. The process is suspended inside ``devices_stopped()``."""

    def __init__(self, devices_stopped: Callable[[], AbstractContextManager[object]]) -> None:
        self._devices_stopped = devices_stopped
        self._handler = self._on_signal  # Each lookup of a method makes a new object; this one can be compared.
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has none of its parent's threads."""
        self._under_way = threading.Lock()
        self._heard_first: dict[int, str] = {}
        self._continued = False

    def taken(self) -> set[signal.Signals]:
        return {number for number in _SIGNALS if signal.getsignal(number) is self._handler}

    def take(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_DFL:
                    return
                signal.signal(number, self._handler)

    def give_back(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in self.taken():
                signal.signal(number, signal.SIG_DFL)
            self._heard_first.clear()

    def heard(self, number: int, source: str) -> None:
        """Act on a signal once, though it may be heard twice.

        Python's handler hears it, but only when the main thread is free. So a thread of ``signals.py`` listens too.
        """
        if number not in self.taken():
            return
        if self._heard_first.setdefault(number, source) != source:
            self._heard_first.pop(number, None)
        elif number == signal.SIGCONT:
            self._continued = True
        elif self._under_way.acquire(blocking=False):
            self._continued = False
            try:
                start_thread(self._suspend, "signal")  # The interrupted code may hold a lock that a hook needs.
            except RuntimeError:
                self._suspend()

    def _on_signal(self, number: int, frame: object) -> None:
        self.heard(number, "handler")

    def _suspend(self) -> None:
        with self._devices_stopped():
            try:
                # The shell may show its prompt while the hooks run, if a parent process was suspended at once. If the
                # user has typed `fg` since, nothing would wake a process that suspended itself now.
                if not self._continued:
                    handler = _set_c_handler(signal.SIGTSTP, None)
                    signal.raise_signal(signal.SIGTSTP)
                    if signal.getsignal(signal.SIGTSTP) is not signal.SIG_DFL:  # Or it was given back meanwhile.
                        _set_c_handler(signal.SIGTSTP, handler)
            finally:
                self._under_way.release()  # Before any episode starts, or a Ctrl-Z at that moment would be lost.

"""Hears the signals that would end the process at once, and only those that nobody else handles.

That works while the main thread is stuck in C code, unless the code holds the GIL, or asyncio or the user has called
``signal.set_wakeup_fd``. Ctrl-C is left to Python, and so needs the main thread. So does SIGTERM after ``ray.init()``,
whose handler calls ``sys.exit()``: the hooks then run at exit, and Ray may abort with status 134 after them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from typing import Callable

from ..core.threads import Running, start_thread
from .suspension import Suspension

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)]
_REPEAT_WINDOW = 3.0  # `timeout`, systemd and a closed terminal each send two signals. One that comes later is meant.
_STUCK_AFTER = 0.05  # A main thread that has not moved for so long after a signal is not going to run the handler.


class FatalSignals:
    """Calls ``clean_up`` with the signal's name, and then lets the signal end the process.

    The caller must not ``take`` and ``give_back`` at once. ``suspension`` is told of its signals while the main thread
    is stuck, since a process has only one wake-up descriptor.
    """

    def __init__(self, clean_up: Callable[[str], None], suspension: Suspension) -> None:
        self._suspension = suspension
        self.received: str | None = None  # The name of the signal that is ending the process.
        self._clean_up = clean_up
        self._first_signal = threading.Lock()  # Taken by whoever hears it first, and never released.
        self._first_heard: dict[str, float] = {}  # When, by the handler and by the reader.
        self._forking = threading.local()
        self._handler = self._on_signal  # Each lookup of a method makes a new object; this one can be compared.
        self._own_references = sys.getrefcount(self._handler)
        self._reader = _WakeupReader(self._on_wakeup)

    def take(self) -> list[str]:
        """Returns the names of the signals that are left with no handler, because this is not the main thread."""
        if _on_main_thread():
            for number in _FATAL:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, self._handler)
        if signal.getsignal(signal.SIGTERM) is self._handler or self._suspension.taken():
            self._reader.start()
        if sys.platform == "win32":
            _console.delay_closing(lambda: signal.getsignal(signal.SIGBREAK) is self._handler)
        return [number.name for number in _FATAL if signal.getsignal(number) is signal.SIG_DFL]

    def give_back(self) -> None:
        """Only the main thread can remove the handlers. One that stays ends the process as the default would."""
        if self.received:
            return
        self._reader.stop()
        if sys.platform == "win32":
            _console.restore()
        if _on_main_thread():
            for number in _FATAL:
                if signal.getsignal(number) is self._handler:
                    signal.signal(number, signal.SIG_DFL)

    def before_fork(self) -> None:
        """Until ``after_fork_in_child``, a signal to the child would reach the parent's reader, and end the parent."""
        ours = {number for number in _FATAL if signal.getsignal(number) is self._handler} | self._suspension.taken()
        self._forking.blocked = ours - signal.pthread_sigmask(signal.SIG_BLOCK, ours)

    def after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(self._forking).pop("blocked", ()))

    def after_fork_in_child(self) -> None:
        self.received, self._first_signal, self._first_heard = None, threading.Lock(), {}
        self._reader.thread = None
        try:
            self._suspension.reset()
            self._suspension.give_back()
            self.give_back()
        finally:
            self.after_fork()

    def _on_signal(self, number: int, frame: object) -> None:
        self._heard(number, "handler")

    def _on_wakeup(self, number: int) -> None:
        """Act in the handler's place, if the main thread is stuck and the signal was surely meant for that handler.

        A handler of the user's may have taken the signal and then put ours back, so that only a second one ends the
        process. To do that the user must have kept ours, which shows in its count of references.
        """
        if number not in _FATAL:
            self._suspension.heard(number, "reader")
            return
        position = _main_thread_position()
        time.sleep(_STUCK_AFTER)
        installed = [fatal for fatal in _FATAL if signal.getsignal(fatal) is self._handler]
        kept_by_user = sys.getrefcount(self._handler) > self._own_references + len(installed)
        if _main_thread_position() == position and not kept_by_user:
            self._heard(number, "reader")

    def _heard(self, number: int, source: str) -> None:
        """One signal may be heard twice: by the reader, and by the handler once the main thread is free again."""
        if signal.getsignal(number) is not self._handler:
            return  # The user has set a handler since. It may be calling the one that it replaced.
        now = time.monotonic()
        if now > self._first_heard.setdefault(source, now) + _REPEAT_WINDOW:
            _die(number)
        if not self._first_signal.acquire(blocking=False):
            return
        name = self.received = signal.Signals(number).name

        def clean_up_and_die() -> None:
            try:
                self._clean_up(name)
            finally:
                _die(number)

        try:
            # On a thread, since the interrupted code may hold a lock that a hook needs.
            start_thread(clean_up_and_die, "signal", daemon=False)
        except RuntimeError:
            clean_up_and_die()


class _WakeupReader:
    """A thread that hears a signal while the main thread is stuck in C code, where Python runs no handler.

    Python writes each signal's number to its wake-up descriptor at once. There is only one, so if asyncio or the
    user has set it, or sets it later, it is theirs.
    """

    _STOP = 0  # No signal has this number.

    def __init__(self, heard: Callable[[int], None]) -> None:
        self._heard = heard
        self._sockets: tuple[socket.socket, socket.socket] | None = None  # To read from, and for Python to write to.
        self.thread: Running | None = None

    def start(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # No descriptor or thread is left. The handler remains.
            if _on_main_thread():
                self._set_descriptor()
            if self._sockets and not self.thread:
                reading = self._sockets[0]
                self.thread = start_thread(lambda: self._read(reading), "signals")

    def stop(self) -> None:
        if not self._sockets:
            return
        reading, writing = self._sockets
        if self.thread:
            with contextlib.suppress(OSError):
                writing.send(bytes([self._STOP]))
            if self.thread is not threading.current_thread():  # A finalizer may run on any thread.
                self.thread.join(1.0)
            self.thread = None
        if _on_main_thread():  # Otherwise Python goes on writing to the descriptor, so it must stay open.
            self._sockets, previous = None, signal.set_wakeup_fd(-1)
            if previous != writing.fileno():
                _restore_descriptor(previous)
            reading.close()
            writing.close()

    def _set_descriptor(self) -> None:
        self._sockets = self._sockets or socket.socketpair()  # Windows takes no pipe here.
        writing = self._sockets[1]
        writing.setblocking(False)
        previous = signal.set_wakeup_fd(writing.fileno(), warn_on_full_buffer=False)
        if previous not in (-1, writing.fileno()):  # Python offers no way to ask first.
            _restore_descriptor(previous)

    def _read(self, reading: socket.socket) -> None:
        reading.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
        with contextlib.suppress(OSError):
            while (byte := reading.recv(1)) and byte[0] != self._STOP:
                self._heard(byte[0])


def _restore_descriptor(descriptor: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # Its owner has closed it.
        signal.set_wakeup_fd(descriptor)


def _main_thread_position() -> tuple[object, int] | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (frame.f_code, frame.f_lasti) if frame else None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _die(number: int) -> None:
    # What signal.signal(number, SIG_DFL) does, which only the main thread may call; and that one may be stuck.
    ctypes.pythonapi.PyOS_setsig(number, None)
    os.kill(os.getpid(), number)


if sys.platform == "win32":

    class _Console:
        """A console that is closed sends SIGBREAK, but Windows ends the process as soon as C's handler returns.

        That is before any Python has run. This handler comes first and does not return, which gives the hooks the
        five seconds that Windows allows.
        """

        _CLOSE_EVENT = 2

        def __init__(self) -> None:
            self._set_handler = ctypes.WinDLL("kernel32").SetConsoleCtrlHandler
            self._handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(self._on_event)
            self._is_ours: Callable[[], bool] | None = None

        def delay_closing(self, is_ours: Callable[[], bool]) -> None:
            if self._is_ours is None:
                self._set_handler(self._handler, True)
            self._is_ours = is_ours

        def restore(self) -> None:
            if self._is_ours is not None:
                self._is_ours = None
                self._set_handler(self._handler, False)

        def _on_event(self, event: int) -> bool:
            is_ours = self._is_ours
            if event == self._CLOSE_EVENT and is_ours and is_ours():
                signal.raise_signal(signal.SIGBREAK)
                threading.Event().wait()
            return False  # On to the next handler.

    _console = _Console()

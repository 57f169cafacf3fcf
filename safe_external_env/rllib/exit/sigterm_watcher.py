"""Holds processes back from acting on a SIGTERM to their group, while others make their devices safe.

Those others each keep a shared lock on one folder, and learn of the signal from a file in it. The watcher is a small
process in the same group, because it must answer within a millisecond, and a Python that trains cannot. It runs this
file, so only the standard library is used here.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from select import select
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

LONGEST = 5.0
_NOTICE = "safe_external_env-sigterm"


class Watcher:
    """Ends with this process, or when it is dismissed."""

    def __init__(self, folder: str, processes: Sequence[Popen[bytes]]) -> None:
        """Raises ``OSError`` if it cannot start."""
        os.stat(__file__)  # There is none in a zip archive.
        _remove_notice(folder)  # Ray may use a folder again.
        command = [sys.executable, "-S", __file__, folder, *(str(process.pid) for process in processes)]
        self._held = processes
        self._process = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)

    def dismiss(self) -> None:
        """Waits for the end of a reprieve that is under way."""
        with contextlib.suppress(TimeoutExpired):
            self._process.communicate(b"\n", LONGEST + 1)  # A forked child may hold the pipe open.
        if self._process.returncode != 0:  # It was killed, perhaps while it held them.
            for process in self._held:
                process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def wanted(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Also for a forked child's copy.
    finally:
        os.close(descriptor)


def has_begun(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _NOTICE))


def _remove_notice(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(os.path.join(folder, _NOTICE))


def _is_wanted(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _watch(folder: str, pids: Sequence[int]) -> None:
    descriptor = os.open(folder, os.O_RDONLY)

    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):  # The program may outlive these.
        signal.signal(number, signal.SIG_IGN)
    # Python would not run a handler for a signal that comes just before the wait.
    heard, bell = os.pipe()
    os.set_blocking(bell, False)
    signal.set_wakeup_fd(bell)
    signal.signal(signal.SIGTERM, lambda *_: None)
    select([heard, sys.stdin], [], [])
    # With no env, the processes may be long gone, and their ids those of others.
    if select([heard], [], [], 0)[0] and _is_wanted(descriptor):
        try:
            send(signal.SIGSTOP)
            deadline = time.monotonic() + LONGEST
            os.close(os.open(os.path.join(folder, _NOTICE), os.O_CREAT))
            while _is_wanted(descriptor) and time.monotonic() < deadline:
                send(signal.SIGSTOP)  # Again and again: `timeout` and systemd send SIGCONT too.
                time.sleep(0.0005)
        finally:
            send(signal.SIGCONT)
            _remove_notice(folder)


if __name__ == "__main__":
    _watch(sys.argv[1], list(map(int, sys.argv[2:])))

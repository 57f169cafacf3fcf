"""Suspends Ray's processes at a SIGTERM to their group, until the envs on this machine have closed.

Each env keeps a shared lock on one folder, and learns of the signal from a file in it. ``train`` keeps one too. The
watcher is a small process in the same group, because it must answer within a millisecond, and a Python that trains
cannot. It runs this file, so only the standard library is used here.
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

LONGEST_DELAY = 5.0
_SIGTERM_FILE = "safe_external_env-sigterm"


class Watcher:
    """Ends with this process, or when it is dismissed."""

    def __init__(self, folder: str, processes: Sequence[Popen[bytes]]) -> None:
        """``processes`` are Ray's head and then its raylet. Raises ``OSError`` if it cannot start."""
        os.stat(__file__)  # There is none in a zip archive.
        _remove_sigterm_file(folder)  # Ray may use a folder again.
        command = [sys.executable, "-S", __file__, folder, *(str(process.pid) for process in processes)]
        self._ray_processes = processes
        self._process = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)

    def dismiss(self) -> None:
        """If it has Ray suspended, this waits for the end of that."""
        with contextlib.suppress(TimeoutExpired):
            self._process.communicate(b"\n", LONGEST_DELAY + 1)  # A forked child may hold the pipe open.
        if self._process.returncode != 0:  # It was killed, perhaps while they were suspended.
            for process in self._ray_processes:
                process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def delaying_sigterm(folder: str) -> Iterator[None]:
    """While any process is in this block, Ray is kept from acting on a SIGTERM."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Also for a forked child's copy.
    finally:
        os.close(descriptor)


def sigterm_came(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _SIGTERM_FILE))


def wait_for_envs(folder: str, deadline: float) -> None:
    """Until no process is inside ``delaying_sigterm``, or ``time.monotonic()`` passes ``deadline``."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        while _any_env_is_open(descriptor) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        os.close(descriptor)


def _remove_sigterm_file(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(os.path.join(folder, _SIGTERM_FILE))


def _any_env_is_open(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _watch(folder: str, pids: Sequence[int]) -> None:
    descriptor = os.open(folder, os.O_RDONLY)

    def send(number: int, to: Sequence[int] = pids) -> None:
        for pid in to:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):  # The program may outlive these.
        signal.signal(number, signal.SIG_IGN)
    # Wait on a pipe that Python writes to at a signal. A handler could miss one that comes just before the wait.
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.set_wakeup_fd(wakeup_write)
    signal.signal(signal.SIGTERM, lambda *_: None)
    select([wakeup_read, sys.stdin], [], [])
    # With no env, the processes may be long gone, and their ids those of others.
    if select([wakeup_read], [], [], 0)[0] and _any_env_is_open(descriptor):
        try:
            send(signal.SIGSTOP)
            deadline = time.monotonic() + LONGEST_DELAY
            os.close(os.open(os.path.join(folder, _SIGTERM_FILE), os.O_CREAT))
            while _any_env_is_open(descriptor) and time.monotonic() < deadline:
                send(signal.SIGSTOP)  # Again and again: `timeout` and systemd send SIGCONT too.
                time.sleep(0.0005)
        finally:
            # If the head outlived the raylet and reported its end, Ray's own code would exit the script, even in the
            # middle of its last save. The head is about to end anyway.
            send(signal.SIGKILL, to=pids[:1])
            send(signal.SIGCONT)
            _remove_sigterm_file(folder)


if __name__ == "__main__":
    _watch(sys.argv[1], list(map(int, sys.argv[2:])))

"""A lock between the processes of one machine, which ends with its holder, however that dies."""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import sys
import threading
from pathlib import Path

if sys.platform == "win32":
    import filelock
else:
    import fcntl

_holders_lock = threading.RLock()
_holders: dict[Path, MachineLock] = {}


class MachineLock:
    """Named by the path of a file. Two in one process exclude each other too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unlock = contextlib.ExitStack()  # Closing it releases the lock.

    @property
    def held(self) -> bool:
        return _holders.get(self.path) is self

    def held_in_this_process(self) -> bool:
        return self.path in _holders

    def try_acquire(self) -> bool:
        with _holders_lock, contextlib.ExitStack() as unlock:
            if self.held_in_this_process() or not _try_lock(self.path, unlock):
                return False
            self._unlock = unlock.pop_all()
            _holders[self.path] = self
        return True

    def release(self) -> None:
        with _holders_lock:
            del _holders[self.path]
            self._unlock.close()


if sys.platform == "win32":

    def _try_lock(path: Path, unlock: contextlib.ExitStack) -> bool:
        try:
            unlock.enter_context(filelock.FileLock(path, timeout=0, thread_local=False))
        except filelock.Timeout:
            return False
        return True

else:
    # Not filelock here: it keeps its descriptor to itself, and a forked child must close that without unlocking.

    def _try_lock(path: Path, unlock: contextlib.ExitStack) -> bool:
        with contextlib.suppress(FileExistsError):
            created = os.open(path, os.O_CREAT | os.O_EXCL)
            os.fchmod(created, 0o666)  # The next driver may be another user's.
            os.close(created)
        try:
            fcntl.flock(_open(path, os.O_NOFOLLOW | os.O_NONBLOCK, unlock), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            return False
        return sys.platform != "linux" or _lock_in_folder(path, unlock)

    def _lock_in_folder(path: Path, unlock: contextlib.ExitStack) -> bool:
        """Lock one byte of the folder too, chosen by the file's name.

        A program that cleans /tmp may delete the file, and a second driver would then lock a new one.
        """
        folder = _open(path.parent, os.O_DIRECTORY, unlock)
        offset = int.from_bytes(hashlib.sha256(os.fsencode(path.name)).digest()[:7], "big")

        def request(command: int, kind: int) -> int:
            layout = struct.Struct("hhqqi0q")  # struct flock
            return int(layout.unpack(fcntl.fcntl(folder, command, layout.pack(kind, os.SEEK_SET, offset, 1, 0)))[0])

        # A folder takes only shared locks: take one, then ask whether anyone else has.
        request(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        return request(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK

    def _open(path: Path, flags: int, unlock: contextlib.ExitStack) -> int:
        descriptor = os.open(path, os.O_RDONLY | flags)
        unlock.callback(os.close, descriptor)
        return descriptor

    def _close_inherited() -> None:
        """A lock lasts until every copy of its descriptor is closed, so a forked helper would keep it."""
        global _holders_lock
        _holders_lock = threading.RLock()
        for lock in list(_holders.values()):
            lock.release()

    os.register_at_fork(
        before=lambda: _holders_lock.acquire(),
        after_in_parent=lambda: _holders_lock.release(),
        after_in_child=_close_inherited,
    )

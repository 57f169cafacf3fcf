"""One live driver for each device name on a machine."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

import filelock

from ..errors import DeviceClaimedError

_HANDOVER = 1.0  # A holder that was just killed may still be exiting.


class Claim:
    """A file lock, which the system releases when the process dies in any way."""

    def __init__(self, name: str, holder: str) -> None:
        # Not $TMPDIR: processes that disagreed about it would both get the device.
        folder = Path("/tmp" if os.name == "posix" else tempfile.gettempdir())
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
        self._note = folder / f"safe_external_env-{digest}.holder"
        self._lock = filelock.FileLock(self._note.with_suffix(".lock"), mode=0o666, thread_local=False)
        try:
            self._lock.acquire(timeout=_HANDOVER)
        except filelock.Timeout:
            raise DeviceClaimedError(
                f"The device {name!r} already has a driver: {self._holder()}. One device takes one sampled "
                "env. Set config.env_runners(num_env_runners=1) or 0 (on old Ray, "
                "config.rollouts(num_rollout_workers=1)), turn evaluation off, and run one trial at a time; "
                "or give each device its own `exclusive` name."
            ) from None
        except PermissionError as error:
            raise DeviceClaimedError(
                f"The lock for the device {name!r} belongs to another user ({error}); its last holder was "
                f"{self._holder()}. Run as that user, or have the file deleted once no driver is running."
            ) from None
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        with contextlib.suppress(OSError):  # The note only serves the message above.
            self._note.unlink(missing_ok=True)
            with self._note.open("x", encoding="utf-8", errors="replace") as note:
                note.write(f"{holder} in process {os.getpid()} ({Path(sys.argv[0]).name}), since {since}")

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._note.unlink()
        self._lock.release()

    def _holder(self) -> str:
        try:
            with self._note.open(encoding="utf-8", errors="replace") as note:
                return note.read(500)
        except OSError:
            return "a process that left no name"

"""One live driver for each device name on a machine."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

from ..errors import DeviceClaimedError
from .machine_lock import MachineLock

_HANDOVER = 1.0  # How long to wait for the lock, since a holder that was just killed may still be exiting.
_RETRY_EVERY = 0.05


class Claim:
    """A lock on a name, and a text file beside it, the note, that says who holds it."""

    def __init__(self, name: str, holder: str) -> None:
        # Not $TMPDIR: processes that disagreed about it would both get the device.
        folder = Path("/tmp" if os.name == "posix" else tempfile.gettempdir())
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
        self._note = folder / f"safe_external_env-{digest}.holder"
        self._lock = MachineLock(self._note.with_suffix(".lock"))
        deadline = time.monotonic() + _HANDOVER
        try:
            while not self._lock.try_acquire():
                if time.monotonic() >= deadline:
                    raise self._claimed_error(name)
                time.sleep(_RETRY_EVERY)
        except PermissionError as error:
            raise DeviceClaimedError(
                f"The lock for the device {name!r} belongs to another user ({error}); its last holder was "
                f"{self._holder()}. Run as that user, or have the file deleted once no driver is running."
            ) from None
        since = time.strftime("%Y-%m-%d %H:%M:%S")
        with contextlib.suppress(OSError):  # The note only serves the messages.
            self._note.unlink(missing_ok=True)
            with self._note.open("x", encoding="utf-8", errors="replace") as note:
                note.write(f"{holder} in process {os.getpid()} ({Path(sys.argv[0]).name}), since {since}")

    def release(self) -> None:
        if self._lock.held:  # Not in a forked child.
            with contextlib.suppress(OSError):
                self._note.unlink()
            self._lock.release()

    def _claimed_error(self, name: str) -> DeviceClaimedError:
        here = (
            "This very process holds it: call stop() on the earlier algorithm, or close() on the earlier env. If "
            "you no longer have either, as when a notebook's cell has run twice, call safe_external_env.close_all(). "
            if self._lock.held_in_this_process()
            else ""
        )
        return DeviceClaimedError(
            f"The device {name!r} already has a driver: {self._holder()}. {here}One device takes one sampled "
            "env. Set config.env_runners(num_env_runners=1) or 0 (on old Ray, "
            "config.rollouts(num_rollout_workers=1)) and run one trial at a time, or give each device its own "
            "`exclusive` name. An evaluation runner is a second driver too: turn evaluation off, and have run() "
            "play evaluation episodes, with `self.episode(training_enabled=False, explore=False)`."
        )

    def _holder(self) -> str:
        try:
            with self._note.open(encoding="utf-8", errors="replace") as note:
                return note.read(500)
        except OSError:
            return "a process that left no name"

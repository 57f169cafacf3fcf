"""Says in the log why a sampler waits while the env or its rigs are paused, since ``train()`` would seem to hang."""

from __future__ import annotations

import logging

from ..core.episode_state import Step
from ..core.notices import printable
from .interface import EnvHandle

PATIENCE = 5.0  # Seconds of waiting for steps, before a pause is worth a line.
REPEAT_AFTER = 60.0

logger = logging.getLogger("safe_external_env")


class PauseLog:
    """For one sampler's thread. A sampler waits only until ``wait_until()``, and then calls ``explain_wait()``."""

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._logged: str | None = None
        self._logged_at = 0.0

    def take_steps(self, limit: int | None = None) -> list[Step]:
        """Wait in ``EnvHandle.take`` for as long as it takes, and say meanwhile if a pause is the cause."""
        while True:
            steps = self._handle.take(self.wait_until(), limit)
            if steps:
                return steps
            self.explain_wait()

    def wait_until(self, deadline: float | None = None) -> float:
        """The time by which a wait that begins now needs explaining, or ``deadline`` if that is sooner."""
        until = self._handle.clock.now() + PATIENCE
        return until if deadline is None else min(until, deadline)

    def explain_wait(self) -> None:
        """Log what is paused, if anything is. The same line is repeated only after ``REPEAT_AFTER`` seconds."""
        cause, now = self._cause(), self._handle.clock.now()
        if cause is None:
            self._logged = None
        elif cause != self._logged or now >= self._logged_at + REPEAT_AFTER:
            self._logged, self._logged_at = cause, now
            logger.warning("Training is waiting for steps, and %s. resume() ends a pause.", cause)

    def _cause(self) -> str | None:
        if reasons := self._handle.lifecycle.pause_reasons():
            return f"the env is paused ({printable('; '.join(reasons.values()))})"
        names = ", ".join(map(repr, self._handle.paused_rigs()))  # With repr, a name cannot hold an escape code.
        return f"these rigs are paused: {names}" if names else None

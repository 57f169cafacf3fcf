"""The library's warnings, rationed so that a fault in a fast loop cannot flood the log."""

from __future__ import annotations

import logging
import threading

from .clock import Clock

logger = logging.getLogger("safe_external_env")

BURST = 10
PERIOD = 60.0


class Notices:
    """One env's warnings. Logging can block, so never call this under the lifecycle's lock."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._windows: dict[str, tuple[float, int]] = {}

    def locked_here(self) -> bool:
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def said(self, topic: str) -> bool:
        return topic in self._said

    def once(self, topic: str, message: str) -> None:
        """Log the first message on ``topic``."""
        with self._lock:
            if topic in self._said:
                return
            self._said.add(topic)
        logger.warning("%s (This warning is shown once.)", message)

    def rationed(self, topic: str, message: str, error: BaseException | None = None) -> None:
        """Log up to ``BURST`` messages on ``topic`` in ``PERIOD`` seconds, and count the rest."""
        now = self._clock.now()
        with self._lock:
            opened, count = self._windows.get(topic, (now, 0))
            if now - opened >= PERIOD:
                if count > BURST:
                    message += f" ({count - BURST} more like this were not logged.)"
                opened, count = now, 0
            self._windows[topic] = (opened, count + 1)
        if count == BURST - 1:
            message += f" (More like this are not logged for {opened + PERIOD - now:.0f} s.)"
        if count < BURST:
            logger.log(logging.ERROR if error else logging.WARNING, "%s", message, exc_info=error)

"""The library's warnings, rationed so that a fault in a fast loop cannot flood the log."""

from __future__ import annotations

import logging
import threading
from typing import Any

from .clock import Clock

logger = logging.getLogger("safe_external_env")

BURST = 10
PERIOD = 60.0


def printable(text: str) -> str:
    """Users' text, with line breaks and escape codes spelled out, so that it cannot forge a line or move a cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class Notices:
    """One env's warnings. Logging can block, so never call this under the lifecycle's lock."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._windows: dict[str, tuple[float, int]] = {}  # By topic: when its period began, and its messages.

    def locked_here(self) -> bool:
        """Whether this thread holds a lock that logging needs, so that it must not wait for a thread that logs."""
        locks: list[Any] = [self._lock]
        source: logging.Logger | None = logger
        while source is not None:
            locks += [handler.lock for handler in source.handlers]
            source = source.parent
        # A handler may have no lock, or one that cannot tell its owner.
        return any(lock._is_owned() for lock in locks if hasattr(lock, "_is_owned"))

    def said(self, topic: str) -> bool:
        return topic in self._said

    def once(self, topic: str, message: str) -> None:
        """Log the first message on ``topic``."""
        with self._lock:
            if topic in self._said:
                return
            self._said.add(topic)
        logger.warning("%s (This warning is shown once.)", message)

    def rationed(
        self, topic: str, message: str, error: BaseException | None = None, level: int = logging.WARNING
    ) -> None:
        """Log up to ``BURST`` messages on ``topic`` in ``PERIOD`` seconds, and count the rest.

        With an ``error``, the level is ERROR, and its traceback is logged too.
        """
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
            logger.log(logging.ERROR if error else level, "%s", message, exc_info=error)

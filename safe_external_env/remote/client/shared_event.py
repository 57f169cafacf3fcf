"""An event that both threads and asyncio tasks can wait for."""

from __future__ import annotations

import asyncio
import contextlib
import threading

from ...core.clock import wait_for_event


class SharedEvent:
    """Any thread may set it, once and for good. The tasks may be on any loops."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._futures: set[asyncio.Future[None]] = set()  # One for each task that is waiting.

    def is_set(self) -> bool:
        return self._event.is_set()

    def set(self) -> None:
        self._event.set()
        for future in list(self._futures):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                future.get_loop().call_soon_threadsafe(finish, future)

    def wait(self, timeout: float | None) -> bool:
        return self.is_set() or wait_for_event(self._event, timeout)

    async def wait_in_task(self, timeout: float | None) -> None:
        future = asyncio.get_running_loop().create_future()
        self._futures.add(future)  # Before the check, so that a ``set`` just after it finds the future.
        try:
            if not self.is_set():
                await asyncio.wait([future], timeout=timeout)
        finally:
            self._futures.discard(future)


def finish(future: asyncio.Future[None]) -> None:
    """Mark it as done, unless it is."""
    if not future.done():
        future.set_result(None)

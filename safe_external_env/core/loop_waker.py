"""Has an asyncio loop call a function, once for any number of requests from other threads."""

from __future__ import annotations

from typing import Any, Callable


class LoopWaker:
    """To wake a loop costs a write to its pipe. That is skipped while an earlier request is still on its way."""

    def __init__(self, loop: Any, callback: Callable[[], object]) -> None:
        self._loop = loop
        self._callback = callback
        self._requested = False

    def wake(self, on_loop: bool = False) -> None:
        """Pass ``on_loop`` from the loop's own thread, which needs no write at all."""
        if self._requested:
            return
        schedule = self._loop.call_soon if on_loop else self._loop.call_soon_threadsafe
        try:
            self._requested = True
            schedule(self._run)
        except RuntimeError:  # The loop is closed.
            self._requested = False
        except BaseException:  # Ctrl-C. If the flag stayed set, no later request would get through.
            self._requested = False
            raise

    def _run(self) -> None:
        self._requested = False
        self._callback()

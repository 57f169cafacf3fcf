"""Calls a function on an asyncio loop, once for any number of requests from other threads."""

from __future__ import annotations

from typing import Any, Callable


class Doorbell:
    """A ring costs a write to the loop's pipe only if none is pending."""

    def __init__(self, loop: Any, callback: Callable[[], object]) -> None:
        self._loop = loop
        self._callback = callback
        self._rung = False

    def ring(self, on_loop: bool = False) -> None:
        if not self._rung:
            self._rung = True
            try:
                (self._loop.call_soon if on_loop else self._loop.call_soon_threadsafe)(self._answer)
            except BaseException as error:  # After Ctrl-C in here, the next ring must still get through.
                self._rung = False
                if not isinstance(error, RuntimeError):  # Which says that the loop is closed.
                    raise

    def _answer(self) -> None:
        self._rung = False
        self._callback()

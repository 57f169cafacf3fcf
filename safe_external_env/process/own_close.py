"""Runs each ``close`` that a subclass defines exactly once, be it a plain function or an ``async def``."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Coroutine, Generator, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Callable

Close = Callable[..., Any]

_callers: ContextVar[tuple[OwnCloses, ...]] = ContextVar("the envs whose own close() this is in", default=())


def is_async(close: object) -> bool:
    return callable(close) and inspect.iscoroutinefunction(inspect.unwrap(close))


class OwnCloses:
    """Those of one env. There are several if a subclass's ``close`` calls ``super().close()``."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._finished: dict[Close, bool] = {}  # Has each that has begun.

    @property
    def running_here(self) -> bool:
        """Whether this thread or task is in one of them."""
        return self in _callers.get() and not all(self._finished.values())

    def call_once(self, close: Close, call: Callable[[], Any]) -> Any:
        if not self._begin(close):
            return None
        with self._running(close):
            return call()

    async def await_once(self, close: Close, call: Callable[[], Any]) -> Any:
        if not self._begin(close):
            return None
        with self._running(close):
            return await call()

    def wait_until_begun(self, close: Close, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: close in self._finished, timeout)

    def wait_until_finished(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: all(self._finished.values()), timeout)

    def _begin(self, close: Close) -> bool:
        with self._changed:
            if close in self._finished:
                return False
            self._finished[close] = False
            self._changed.notify_all()
        return True

    @contextlib.contextmanager
    def _running(self, close: Close) -> Iterator[None]:
        outer = _callers.get()
        try:
            _callers.set((self, *outer))
            yield
        finally:
            _callers.set(outer)
            with self._changed:
                self._finished[close] = True
                self._changed.notify_all()


class OptionalAwait(Coroutine[Any, Any, Any]):
    """What an async ``close()`` returns: a coroutine, made only if it is awaited, so that Python does not warn if not.

    The close goes ahead either way, because RLlib and ``with`` call it as a plain function.
    """

    def __init__(self, make_coroutine: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._make_coroutine = make_coroutine

    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, Any]:
        return self._make_coroutine()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

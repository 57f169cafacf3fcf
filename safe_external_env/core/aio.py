"""How a task of asyncio waits for an operation.

The env's methods are plain functions, and so are the overrides that users wrote for them. ``call`` runs one in a
greenlet, which hands each operation to the task and is resumed when it is done. So threads and tasks share every
line but the wait.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from functools import partial
from typing import Any, Callable

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

from .clock import Clock
from .doorbell import Doorbell
from .waiting import Operation, here


async def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``function(*args, **kwargs)``, with each of the library's waits in it awaited."""
    loop, worker = asyncio.get_running_loop(), greenlet(partial(function, *args, **kwargs))
    worker.gr_context = getcurrent().gr_context

    def resume(method: Callable[..., Any], *arguments: Any) -> Any:
        outer = here.waiter, here.loop
        worker.parent = getcurrent()
        try:
            here.waiter, here.loop = _suspend, loop
            return method(*arguments)
        finally:
            here.waiter, here.loop = outer

    result = resume(worker.switch)
    while not worker.dead:
        try:
            await _finish(*result)
        except GeneratorExit as error:  # The coroutine is being destroyed, and may await nothing more.
            with contextlib.suppress(greenlet.error, ValueError):  # Its thread is gone; the env's close() remains.
                while not worker.dead:
                    resume(worker.throw, error)
            raise
        except BaseException as error:
            result = resume(worker.throw, type(error), error, error.__traceback__)
        else:
            result = resume(worker.switch)
    return result


def _suspend(operation: Operation, clock: Clock) -> None:
    parent = getcurrent().parent
    assert parent is not None
    parent.switch(operation, clock)


async def _finish(operation: Operation, clock: Clock) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    bell = getattr(_bells, "bell", None)
    if bell is None or bell.loop is not loop:
        bell = _bells.bell = _Bell(loop)
    done = operation.submit(partial(bell.ring, woken))
    while not done:
        alarm = None if operation.deadline is None else clock.alarm(loop, operation.deadline, woken.set)
        try:
            await woken.wait()
        finally:
            if alarm is not None:
                alarm.cancel()
        woken.clear()
        done = operation.poll()


class _Bell:
    """Wakes any number of a loop's tasks from another thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._events: deque[asyncio.Event] = deque()
        self._doorbell = Doorbell(loop, self._wake)

    def ring(self, event: asyncio.Event) -> None:
        self._events.append(event)
        self._doorbell.ring()

    def _wake(self) -> None:
        while self._events:
            self._events.popleft().set()


_bells = threading.local()

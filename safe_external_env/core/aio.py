"""How a task of asyncio waits for an operation.

The env's methods are plain functions, and so are the overrides that users wrote for them. ``call`` runs one in a
greenlet, which is a call stack that can be suspended. Where a thread would block, the greenlet hands the operation to
the task, which awaits it and then resumes the greenlet. So threads and tasks share every line but the wait.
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
from .loop_waker import LoopWaker
from .waiting import Operation, awaiting_task

_this_thread = threading.local()  # Holds the _EventSetter of the thread's loop.


async def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``function(*args, **kwargs)``, with each of the library's waits in it awaited."""
    loop = asyncio.get_running_loop()
    worker = greenlet(partial(function, *args, **kwargs))
    worker.gr_context = getcurrent().gr_context  # So that it sees the task's context variables.

    def resume(switch_or_throw: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the function's result if it has finished, and else the arguments of ``_suspend``."""
        outer = awaiting_task.wait, awaiting_task.loop
        worker.parent = getcurrent()
        try:
            awaiting_task.wait, awaiting_task.loop = _suspend, loop
            return switch_or_throw(*arguments)
        finally:
            awaiting_task.wait, awaiting_task.loop = outer

    result = resume(worker.switch)
    while not worker.dead:
        operation, clock = result
        try:
            await await_operation(operation, clock)
        except GeneratorExit as error:  # The coroutine is being destroyed, and may await nothing more.
            # A greenlet cannot be resumed once its thread has ended. Then the env's close() aborts the episode.
            with contextlib.suppress(greenlet.error, ValueError):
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


async def await_operation(operation: Operation, clock: Clock) -> None:
    """What ``waiting.wait`` is for a thread, except that the caller sees to ``cancel``."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    setter = getattr(_this_thread, "setter", None)
    if setter is None or setter.loop is not loop:
        setter = _this_thread.setter = _EventSetter(loop)
    done = operation.submit(partial(setter.set_soon, woken))
    while not done:
        alarm = None if operation.deadline is None else clock.alarm(loop, operation.deadline, woken.set)
        try:
            await woken.wait()
        finally:
            if alarm is not None:
                alarm.cancel()
        woken.clear()
        done = operation.poll()


class _EventSetter:
    """Sets a loop's events from other threads. A batch of a thousand answers then wakes the loop only once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._events: deque[asyncio.Event] = deque()
        self._waker = LoopWaker(loop, self._set_all)

    def set_soon(self, event: asyncio.Event) -> None:
        self._events.append(event)
        self._waker.wake()

    def _set_all(self) -> None:
        while self._events:
            self._events.popleft().set()

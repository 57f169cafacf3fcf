"""How a task of asyncio calls a function that may block, such as a user's override that takes a lock.

It is ``aio.call`` with a thread in place of the greenlet. The function runs on the thread, but each of the library's
waits in it is still handed to the task. So to cancel the task takes a start out of its line, as it does there.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import queue
from functools import partial
from typing import Any, Callable, Optional

from .aio import await_operation
from .clock import Clock
from .threads import Job, start_thread
from .waiting import Operation, awaiting_task

MAX_IDLE_THREADS = 64

_Inbox = queue.SimpleQueue[Optional[Job]]  # None ends the thread.


class ThreadCalls:
    """Used on one loop. Each call under way has a thread, since one that queued might be what the others wait for."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._closed = False

    async def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """``function(*args, **kwargs)``. A cancellation is raised in its next wait, and is dropped if it has none."""
        inbox = self._idle.pop() if self._idle else _start_thread()
        call = _CallOnThread(partial(function, *args, **kwargs))
        inbox.put(partial(contextvars.copy_context().run, call.run))
        try:
            return await call.result()
        finally:
            if self._closed or len(self._idle) >= MAX_IDLE_THREADS:
                inbox.put(None)
            else:
                self._idle.append(inbox)

    def close(self) -> None:
        """End the idle threads, and each other one once its call has returned."""
        self._closed = True
        while self._idle:
            self._idle.pop().put(None)


def _start_thread() -> _Inbox:
    def run_jobs() -> None:
        while job := inbox.get():
            job()
            del job  # Or an idle thread would keep its last arguments alive.

    inbox: _Inbox = queue.SimpleQueue()
    start_thread(run_jobs, "call")
    return inbox


class _CallOnThread:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._loop = asyncio.get_running_loop()
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._to_task: asyncio.Queue[tuple[Operation, Clock] | None] = asyncio.Queue()  # None once it has returned.
        self._to_thread: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()  # How the wait ended.

    # On the thread

    def run(self) -> None:
        awaiting_task.wait, awaiting_task.loop = self._wait, self._loop
        try:
            self._outcome.set_result(self._function())
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            awaiting_task.wait = awaiting_task.loop = None
            self._loop.call_soon_threadsafe(self._to_task.put_nowait, None)

    def _wait(self, operation: Operation, clock: Clock) -> None:
        self._loop.call_soon_threadsafe(self._to_task.put_nowait, (operation, clock))
        error = self._to_thread.get()
        if error is not None:
            raise error

    # In the task

    async def result(self) -> Any:
        cancellation = None
        while True:
            try:
                wait = await self._to_task.get()
            except asyncio.CancelledError as error:  # To leave now would lose an episode that the function opens.
                cancellation = error
                continue
            if wait is None:
                return self._outcome.result()
            self._to_thread.put(cancellation or await _error_of_wait(*wait))
            cancellation = None


async def _error_of_wait(operation: Operation, clock: Clock) -> BaseException | None:
    try:
        await await_operation(operation, clock)
    except (Exception, asyncio.CancelledError) as error:
        return error
    return None

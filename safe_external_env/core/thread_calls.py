"""How code inside ``aio.call`` calls a function that may block, such as a user's override that takes a lock.

The function runs on a thread, but each of the library's waits in it is handed back to the task. So to cancel the task
still takes a start out of its line, and an async hook still runs on the task's loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import queue
from functools import partial
from typing import Any, Callable, Optional

from .clock import Clock
from .threads import Job, start_thread
from .waiting import Operation, Waker, awaiting_task, wait

MAX_IDLE_THREADS = 64

_Inbox = queue.SimpleQueue[Optional[Job]]  # None ends the thread.


class ThreadCalls:
    """Used on one loop. Each call under way has a thread, since one that queued might be what the others wait for."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._idle: list[_Inbox] = []
        self._closed = False

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """``function(*args, **kwargs)``. A cancellation is raised in its next wait, and is dropped if it has none."""
        inbox = self._idle.pop() if self._idle else _start_thread()
        call = _CallOnThread(partial(function, *args, **kwargs))
        inbox.put(partial(contextvars.copy_context().run, call.run))
        try:
            return call.result(self._clock)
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
    """It is also the ``Operation`` of waiting until the function returns, or reaches one of the library's waits."""

    deadline: float | None = None

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._loop = awaiting_task.loop
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._to_task: queue.SimpleQueue[tuple[Operation, Clock] | None] = queue.SimpleQueue()  # None: it returned.
        self._to_thread: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()  # How the wait ended.
        self._waker: Waker = lambda: None

    # On the thread

    def run(self) -> None:
        awaiting_task.wait, awaiting_task.loop = self._wait_in_task, self._loop
        try:
            self._outcome.set_result(self._function())
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            awaiting_task.wait = awaiting_task.loop = None
            self._to_task.put(None)
            self._waker()

    def _wait_in_task(self, operation: Operation, clock: Clock) -> None:
        self._to_task.put((operation, clock))
        self._waker()
        error = self._to_thread.get()
        if error is not None:
            raise error

    # In the task

    def result(self, clock: Clock) -> Any:
        cancellation = None
        while True:
            try:
                wait(self, clock)
            except asyncio.CancelledError as error:  # To leave now would lose an episode that the function opens.
                cancellation = error
                continue
            handed_over = self._to_task.get()
            if handed_over is None:
                return self._outcome.result()
            self._to_thread.put(cancellation or _error_of_wait(*handed_over))
            cancellation = None

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self.poll()

    def poll(self) -> bool:
        return not self._to_task.empty()

    def cancel(self, error: BaseException) -> None:
        """A thread cannot be interrupted."""


def _error_of_wait(operation: Operation, clock: Clock) -> BaseException | None:
    """It does not cancel an operation that fails: the ``wait`` on the thread does."""
    assert awaiting_task.wait is not None
    try:
        awaiting_task.wait(operation, clock)
    except (Exception, asyncio.CancelledError) as error:
        return error
    return None

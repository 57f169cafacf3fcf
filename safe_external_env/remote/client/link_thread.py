"""The thread on which a link runs its asyncio loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, Callable

from ...core.clock import wait_for_event
from ...core.threads import start_thread


class LinkThread:
    """Callbacks and futures may be given to ``loop`` before ``start``."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(DaemonExecutor())

    def start(self, main: Coroutine[Any, Any, None]) -> None:
        """Run ``main``, then cancel the tasks that are left and close the loop."""
        running = threading.Event()
        self.loop.call_soon(running.set)
        self._thread = start_thread(lambda: self._run(main), "link")
        # A forked child would close its copy of a loop that is not running yet. That would take the wake-up pipe out
        # of the selector, which it shares with this process.
        wait_for_event(running)

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        """From any thread or finalizer. It does nothing once the loop is closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *args)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self, main: Coroutine[Any, Any, None]) -> None:
        with contextlib.closing(self.loop) as loop:
            loop.run_until_complete(main)
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))


class DaemonExecutor(concurrent.futures.ThreadPoolExecutor):
    """A daemon thread for each job, such as looking up a host or loading a policy.

    asyncio's own pool takes no job once the main thread has returned, and holds up the exit while one runs.
    """

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        def run() -> None:
            try:
                future.set_result(job(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        start_thread(run, "link job")
        return future

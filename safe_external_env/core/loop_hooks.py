"""Runs an ``async def`` hook on the loop that started its episode, or on a fresh one if that is gone."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import partial
from typing import Any, Callable

from .clock import Clock, Signal
from .notices import Notices
from .records import Record
from .threads import Workers
from .waiting import here

LOOP_PATIENCE = 1.0  # A loop that has not begun a hook by then is reported.
_LOOK_EVERY = 0.05  # Nothing tells another thread that a loop has stopped.

_inside: ContextVar[object] = ContextVar("the task of the hook that scheduled this", default=None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


class _Job:
    def __init__(
        self, record: Record, hook: Callable[[], Awaitable[None]], finish: Callable[[BaseException | None], None]
    ) -> None:
        self.record, self.hook, self.finish = record, hook, finish
        self.loop: Any = None  # Set by the loop that begins it.
        self.task: object = None  # A loop holds its tasks weakly.
        self.reported = False


class _HookTask(asyncio.Task):  # type: ignore[type-arg]
    """Only the hook's own timeouts can cancel it: not the end of ``asyncio.run``, nor a sweep of all tasks."""

    def cancel(self, *args: Any, **kwargs: Any) -> bool:
        return _inside.get() is self and super().cancel(*args, **kwargs)


class LoopHooks:
    def __init__(self, clock: Clock, notices: Notices, workers: Workers) -> None:
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._lock = threading.RLock()
        self._jobs: dict[_Job, None] = {}  # Those that were sent to an episode's loop, until they finish.
        self._watcher: Signal | None = None

    def run(
        self, record: Record, hook: Callable[[], Awaitable[None]], finish: Callable[[BaseException | None], None]
    ) -> None:
        """Returns at once. ``finish`` is called once, with what the hook raised."""
        job = _Job(record, hook, finish)
        with self._lock:
            self._jobs[job] = None
        if record.loop is None or not record.loop.is_running():
            self._run_on_fresh_loop([job])
            return
        with contextlib.suppress(RuntimeError):  # It has just closed, as the watcher will find.
            record.loop.call_soon_threadsafe(self._make_task, job)
        if record.loop is not here.loop:  # Otherwise a task of that loop awaits the hook, which keeps it running.
            self.watch()

    def watch(self) -> None:
        """Have a thread look after the hooks that are under way, in case their loops stop or block."""
        with self._lock:
            if self._watcher is not None or not self._jobs:
                return
            signal = self._watcher = Signal()
        if not self._workers.spawn(partial(self._watch, signal), "loops"):
            self._watcher = None

    def _make_task(self, job: _Job) -> None:
        job.task = _HookTask(self._perform(job), loop=job.record.loop)

    def _run_on_fresh_loop(self, jobs: list[_Job]) -> None:
        self._workers.submit([partial(lambda job: asyncio.run(self._perform(job)), job) for job in jobs])

    async def _perform(self, job: _Job) -> None:
        with self._lock:
            if job.loop is not None:
                return
            job.loop = asyncio.get_running_loop()
        try:
            _inside.set(job.task)
            await job.hook()
        except BaseException as error:
            self._finish(job, error)
            if isinstance(error, KeyboardInterrupt):  # It is meant for the program, whose loop this is.
                raise
        else:
            self._finish(job, None)

    def _finish(self, job: _Job, failure: BaseException | None) -> None:
        with self._lock:
            if job not in self._jobs:
                return
            del self._jobs[job]
            if not self._jobs and self._watcher is not None:
                self._watcher.put()
        job.finish(failure)

    def _watch(self, signal: Signal) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._watcher = None
                    return
                jobs = [job for job in self._jobs if job.record.loop is not None]
            now = self._clock.now()
            self._run_on_fresh_loop([job for job in jobs if job.loop is None and not job.record.loop.is_running()])
            for job in jobs:
                if job.loop is not None and job.loop.is_closed():
                    self._finish(job, RuntimeError("Its loop was closed before it had finished."))
                elif job.loop is None and not job.reported and now >= job.record.touched + LOOP_PATIENCE:
                    job.reported = True
                    self._notices.rationed(
                        "blocked loop",
                        f"The async on_episode_closed of episode {job.record.episode_id!r} has waited "
                        f"{LOOP_PATIENCE:g} s for the loop of thread {job.record.thread!r}, so the device is not safe "
                        "yet. Find what blocks that loop; a plain `def` hook needs none.",
                    )
            self._clock.wait(signal, now + _LOOK_EVERY)

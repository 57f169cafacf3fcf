"""Runs an ``async def`` hook on the loop that started its episode, or on a fresh loop if that one has stopped."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import partial
from typing import Any, Callable

from . import messages
from .clock import Clock, Signal
from .episode_state import EpisodeState
from .notices import Notices
from .threads import Workers
from .waiting import awaiting_task

LOOP_PATIENCE = 1.0  # A loop that has not begun a hook by then is reported.
_POLL_INTERVAL = 0.05  # asyncio has no way to tell another thread that a loop has stopped.

# The hook's task, as seen by the hook itself and by the callbacks that it schedules, such as its timeouts.
_own_task: ContextVar[object] = ContextVar("the task of this hook", default=None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


class _AsyncHook:
    """One hook, from when it is sent to a loop until it has finished."""

    def __init__(
        self, episode: EpisodeState, run: Callable[[], Awaitable[None]], finish: Callable[[BaseException | None], None]
    ) -> None:
        self.episode = episode
        self.run = run
        self.finish = finish
        self.begun_on: Any = None  # The loop that has begun it. Two may be asked, and only the first runs it.
        self.task: object = None  # Kept here, since a loop holds its tasks only weakly.
        self.warned = False


class _HookTask(asyncio.Task):  # type: ignore[type-arg]
    """Only the hook's own timeouts can cancel it. The end of ``asyncio.run`` would, with the motor still on."""

    def cancel(self, *args: Any, **kwargs: Any) -> bool:
        return _own_task.get() is self and super().cancel(*args, **kwargs)


class LoopHooks:
    def __init__(self, clock: Clock, notices: Notices, workers: Workers) -> None:
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._lock = threading.RLock()
        self._unfinished: dict[_AsyncHook, None] = {}
        self._watcher: Signal | None = None  # Wakes the thread of ``watch``. None while there is none.

    def run(
        self, episode: EpisodeState, run: Callable[[], Awaitable[None]], finish: Callable[[BaseException | None], None]
    ) -> None:
        """Returns at once. ``finish`` is called once, with what the hook raised."""
        hook = _AsyncHook(episode, run, finish)
        with self._lock:
            self._unfinished[hook] = None
        if episode.loop is None or not episode.loop.is_running():
            self._run_on_fresh_loops([hook])
            return
        with contextlib.suppress(RuntimeError):  # The loop has just closed, as the watching thread will find.
            episode.loop.call_soon_threadsafe(self._make_task, hook)
        if episode.loop is not awaiting_task.loop:  # Otherwise a task awaits the hook, which keeps that loop running.
            self.watch()

    def watch(self) -> None:
        """Have a thread look after the unfinished hooks, in case their loops stop or block."""
        with self._lock:
            if self._watcher is not None or not self._unfinished:
                return
            signal = self._watcher = Signal()
        if not self._workers.spawn(partial(self._watch, signal), "loops"):
            self._watcher = None

    def _make_task(self, hook: _AsyncHook) -> None:
        hook.task = _HookTask(self._perform(hook), loop=hook.episode.loop)

    def _run_on_fresh_loops(self, hooks: list[_AsyncHook]) -> None:
        def run(hook: _AsyncHook) -> None:
            asyncio.run(self._perform(hook))

        self._workers.submit([partial(run, hook) for hook in hooks])

    async def _perform(self, hook: _AsyncHook) -> None:
        with self._lock:
            if hook.begun_on is not None:
                return
            hook.begun_on = asyncio.get_running_loop()
        try:
            _own_task.set(hook.task)
            await hook.run()
        except BaseException as error:
            self._finish(hook, error)
            if isinstance(error, KeyboardInterrupt):  # It is meant for the program, whose loop this is.
                raise
        else:
            self._finish(hook, None)

    def _finish(self, hook: _AsyncHook, failure: BaseException | None) -> None:
        with self._lock:
            if hook not in self._unfinished:
                return
            del self._unfinished[hook]
            if not self._unfinished and self._watcher is not None:
                self._watcher.put()
        hook.finish(failure)

    def _watch(self, signal: Signal) -> None:
        while True:
            with self._lock:
                if not self._unfinished:
                    self._watcher = None
                    return
                hooks = [hook for hook in self._unfinished if hook.episode.loop is not None]
            now = self._clock.now()
            not_begun = [hook for hook in hooks if hook.begun_on is None]
            self._run_on_fresh_loops([hook for hook in not_begun if not hook.episode.loop.is_running()])
            for hook in hooks:
                if hook.begun_on is None:
                    self._warn_if_loop_is_blocked(hook, now)
                elif hook.begun_on.is_closed():
                    self._finish(hook, RuntimeError("Its loop was closed before it had finished."))
            self._clock.wait(signal, now + _POLL_INTERVAL)

    def _warn_if_loop_is_blocked(self, hook: _AsyncHook, now: float) -> None:
        ending = hook.episode.ending
        if ending is not None and now >= ending.at + LOOP_PATIENCE and not hook.warned:
            hook.warned = True
            self._notices.rationed("blocked loop", messages.blocked_loop(hook.episode, LOOP_PATIENCE))

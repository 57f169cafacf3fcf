"""The start and the end of an env: its ``run()``, its claim on a device, and the order in which it closes."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Awaitable
from typing import Any, Callable

from ..core import messages
from ..core.hooks import HOOK_WAIT
from ..core.lifecycle import Lifecycle
from ..core.notices import logger
from ..core.threads import start_thread
from ..errors import EnvClosedError
from . import shutdown
from .device_lock import Claim

UNWIND_WAIT = 3.0
_UNWIND_BEFORE_OWN_CLOSE = 0.5


class Supervisor:
    """``stop_episodes`` makes the device safe at once; ``close`` does that and then waits for everything."""

    def __init__(self, env: Any, lifecycle: Lifecycle, exclusive: str | None) -> None:
        self.env = env
        self.lifecycle = lifecycle
        # The thread that built the env, or that samples it. If it outlives the main thread, so does the env.
        # None stands for every non-daemon thread.
        self.owner_thread: threading.Thread | None = threading.current_thread()
        self.stopped = threading.Event()
        self.released = threading.Event()  # The hooks and close() are done with the device.
        self.failure: BaseException | None = None  # What run() raised, unless only because the env was closed.
        self._exclusive = exclusive
        self._claim: Claim | None = None
        self._lock = threading.RLock()
        self._this_thread = threading.local()
        self._started = self._ended = False
        self._watched = False
        self._run_finished = threading.Event()
        self._waited_for_run = False
        self._own_closes: dict[object, bool] = {}  # Each that has begun, and whether it has finished.
        self._own_close_finished = threading.Condition(self._lock)
        shutdown.register(self)

    keeper = property(fset=lambda self, thread: setattr(self, "owner_thread", thread))  # Until the client has moved.

    def watch(self) -> None:
        """Have the env closed when the process ends."""
        if not self._watched and not self.lifecycle.closed:
            self._watched = True
            shutdown.watch(self)

    def start(self) -> bool:
        """Claim the device and start ``run()``. False if that has happened before."""
        with self._lock:
            if self._started:
                return False
            if self.lifecycle.closed:
                raise messages.env_closed()
            if self._exclusive is not None and self._claim is None:
                self._claim = Claim(self._exclusive, type(self.env).__name__)
            self._watched = True
            shutdown.watch(self)
            # The env stays the thread, as upstream, so that join() and is_alive() keep their meaning.
            run, own = self.env.run, vars(self.env).get("run")
            self.env.run = lambda: self._supervise(run, own)
            threading.Thread.start(self.env)
            self._started = True
        return True

    def begin_sampling(self) -> None:
        self.owner_thread = threading.current_thread()
        if self.env.ident is None:
            self.env.start()  # Through a subclass's override, as upstream.

    def stop_episodes(self, cause: BaseException | None = None) -> None:
        """Abort the open episodes, start their hooks, and refuse further calls. Waits for nothing."""
        self.lifecycle.close(cause)
        self.stopped.set()

    def close(self, own_close: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Any:
        """Stop the episodes, wait for the hooks, run a subclass's ``close`` if it has not run, wait for ``run()``."""
        if self.lifecycle.stopped is messages.forked:
            return None  # The device is the parent's.
        if self.lifecycle.interrupted() or self.lifecycle.hooks_need_this_loop():
            start_thread(lambda: self.close(own_close, *args, **kwargs), "close")
            return None
        self.stop_episodes()
        if self.lifecycle.wait_for_hooks() and not self.lifecycle.hooks.running_here:
            self.lifecycle.workers.join(HOOK_WAIT)
        outermost = not getattr(self._this_thread, "closing", False)
        self._this_thread.closing = True
        try:
            return self._run_once(own_close, args, kwargs) if own_close else None
        finally:
            if outermost:
                self._this_thread.closing = False
                self._release_device()

    def close_env(self) -> None:
        """Call the ``close`` of the env's class, and log what it raises. An instance may use that name otherwise."""
        close = type(self.env).close
        try:
            close(self.env) if callable(close) else self.close()
        except Exception:
            logger.exception("%s.close() raised.", type(self.env).__name__)

    def disown(self) -> None:
        """In a forked child: the device is the parent's."""
        self.lifecycle.disown()

    def _supervise(self, run: Callable[[], object], own: object) -> None:
        if own is None:
            del self.env.run
        else:
            self.env.run = own
        try:
            result = run()
            if inspect.isawaitable(result):
                asyncio.run(self._supervise_on_loop(result))
        except BaseException as error:
            self._run_ended(error)
        else:
            self._run_ended(None)
        if not self.lifecycle.closed:
            self.lifecycle.wait_for_hooks()
        self._run_finished.set()

    async def _supervise_on_loop(self, run: Awaitable[object]) -> None:
        from ..core import aio

        try:
            await run
        except BaseException as error:
            self._run_ended(error)
        else:
            self._run_ended(None)
        await aio.call(self.lifecycle.hooks.wait, None, HOOK_WAIT)  # They may need this loop.

    def _run_ended(self, cause: BaseException | None) -> None:
        if self._ended:
            return
        self._ended = True
        if not (self.lifecycle.closed and _only_says_closed(cause)):
            self.failure = cause
        self.lifecycle.driver_stopped(cause)
        if self.failure is not None:
            logger.error("%s.run() raised, so its episodes are aborted.", type(self.env).__name__, exc_info=cause)

    def _run_once(self, own_close: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock:
            if own_close in self._own_closes:
                return None
            self._own_closes[own_close] = False
        try:
            try:
                # It may release what run() is using; but it may also be what tells run() to return.
                self._wait_for_run(_UNWIND_BEFORE_OWN_CLOSE)
            finally:  # Even after Ctrl-C in that wait.
                result = own_close(self.env, *args, **kwargs)
        finally:
            with self._lock:
                self._own_closes[own_close] = True
                self._own_close_finished.notify_all()
        return result

    def _wait_for_run(self, timeout: float) -> bool:
        """False if ``run()`` is still going."""
        if self.env is threading.current_thread() or not self._started:
            return True
        if not self._run_finished.wait(0 if self._waited_for_run else timeout):
            return False
        with contextlib.suppress(TypeError):  # A subclass's own ``_stop`` flag breaks join() on some Pythons.
            threading.Thread.join(self.env, timeout)
        return True

    def _release_device(self) -> None:
        # Another thread may be in the subclass's close(), still using the device; it lets go when done.
        with self._lock:
            patience = 0 if self.env is threading.current_thread() else HOOK_WAIT
            if not self._own_close_finished.wait_for(lambda: all(self._own_closes.values()), patience):
                return
        try:
            if not self._wait_for_run(UNWIND_WAIT):
                self._waited_for_run = True
                frame = sys._current_frames().get(self.env.ident)
                calls = [call for call in traceback.extract_stack(frame) if call.name == "run"] if frame else []
                where = f", at {calls[-1].filename}:{calls[-1].lineno}" if calls else ""
                self.lifecycle.notices.once(
                    "stuck run",
                    f"run() is still going {UNWIND_WAIT:g} s after close(){where}. Let EnvClosedError "
                    "propagate, or have the subclass's own close() tell run() to return.",
                )
        finally:
            with self._lock:
                claim, self._claim = self._claim, None
            if claim:
                claim.release()
            shutdown.forget(self)
            self.released.set()


def _only_says_closed(error: BaseException | None) -> bool:
    grouped = getattr(error, "exceptions", None)  # A task group gathers one from each task.
    return all(map(_only_says_closed, grouped)) if isinstance(grouped, tuple) else isinstance(error, EnvClosedError)

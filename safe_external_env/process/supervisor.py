"""The start and the end of an env: its ``run()``, its claim on a device, and the order in which it closes.

That order is: abort the episodes, wait for their hooks, tell the listeners, call the subclass's own ``close``, wait
for ``run()`` to return, and give up the claim.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Awaitable, Iterator
from functools import partial
from typing import Any, Callable

from ..core import messages
from ..core.clock import wait_for_event, wait_for_future
from ..core.episode_state import Abort
from ..core.hooks import HOOK_GRACE, HOOK_WAIT
from ..core.lifecycle import Lifecycle
from ..core.notices import logger
from ..core.threads import start_thread
from ..errors import EnvClosedError
from . import shutdown
from .device_lock import Claim
from .own_close import Close, OptionalAwait, OwnCloses, is_async

UNWIND_WAIT = 3.0  # How long close() waits for run() to return.
# A subclass's close() may release what run() is using; but it may also be what tells run() to return.
_UNWIND_BEFORE_OWN_CLOSE = 0.5
_LOOP_PATIENCE = 1.0  # If run()'s loop has not begun an async close() by then, a new loop does.

_unnamed_realtime_drivers: weakref.WeakSet[Supervisor] = weakref.WeakSet()


class Supervisor:
    """``stop_episodes`` makes the device safe at once; ``close`` does that and then waits for everything."""

    def __init__(self, env: Any, lifecycle: Lifecycle, exclusive: str | None, *, realtime: bool = False) -> None:
        self.env = env
        self.lifecycle = lifecycle
        # The thread that built the env, or that samples it. If it outlives the main thread, so does the env.
        # None stands for every non-daemon thread.
        self.owner_thread: threading.Thread | None = threading.current_thread()
        self.stopped = threading.Event()
        self.released = threading.Event()  # The hooks and close() are done with the device.
        self.failure: BaseException | None = None  # What run() raised, unless only because the env was closed.
        self._exclusive = exclusive
        self._realtime = realtime
        self._claim: Claim | None = None
        self._lock = threading.RLock()
        self._watched = False
        self._started = False
        self._run_end_reported = False
        self._run_finished = threading.Event()
        self._gave_up_on_run = False
        self._run_loop: asyncio.AbstractEventLoop | None = None  # While an async run() has one.
        self._own_closes = OwnCloses()
        self._close_tasks: list[asyncio.Task[Any]] = []  # A loop holds its tasks weakly.
        shutdown.register(self)

    # Starting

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
            # The env itself is the thread, as RLlib's is, so that join() and is_alive() keep their meaning.
            # A thread calls self.run, so that is replaced until the thread has begun.
            self.env.run = partial(self._supervise, self.env.run, vars(self.env).get("run"))
            self._started = True  # First, or close() would not wait for run() after a Ctrl-C in the next call.
            try:
                threading.Thread.start(self.env)
            except Exception:
                self._started = False
                raise
        if self._realtime and self._exclusive is None:
            self._warn_of_a_second_driver()
        return True

    def refuse_if_closed(self) -> None:
        if self.lifecycle.stopped is messages.forked:
            raise messages.forked()
        if self.lifecycle.closed:
            name = type(self.env).__name__
            raise EnvClosedError(f"This {name} is closed, and an env runs only once. Build a new env for each run.")

    def spawn(self, target: Callable[[], None], role: str) -> None:
        """Start a thread that closing the env waits for."""
        if not self.lifecycle.workers.spawn(target, role):
            raise RuntimeError(f"Cannot start the {role} thread: the system has none left.")

    def _warn_of_a_second_driver(self) -> None:
        name = type(self.env).__name__  # Not the class: a notebook's cell defines it anew each time.
        others = [other for other in _unnamed_realtime_drivers.copy() if not other.lifecycle.stopped]
        _unnamed_realtime_drivers.add(self)
        if any(type(other.env).__name__ == name for other in others):
            logger.warning(
                "A second %s with realtime=True has started in this process, and the first is still running. If a "
                "notebook's cell has run twice, both now drive one device: call safe_external_env.close_all(), and "
                "build the algorithm again. If they drive different devices, give each its own `exclusive` name.",
                name,
            )

    # run()

    def _supervise(self, run: Callable[[], object], instance_run: object) -> None:
        if instance_run is None:
            del self.env.run
        else:
            self.env.run = instance_run
        try:
            result = run()
            if inspect.isawaitable(result):
                asyncio.run(self._supervise_on_loop(result))
        except BaseException as error:
            self._report_run_end(error)
        else:
            self._report_run_end(None)
        if not self.lifecycle.closed:
            self.lifecycle.wait_for_hooks()
        self._run_finished.set()

    async def _supervise_on_loop(self, run: Awaitable[object]) -> None:
        from ..core import aio

        self._run_loop = asyncio.get_running_loop()
        try:
            await run
        except BaseException as error:
            self._report_run_end(error)
        else:
            self._report_run_end(None)
        await aio.call(self.lifecycle.hooks.wait, None, HOOK_WAIT)  # They may need this loop.
        if close := self._async_close():  # It releases what run() opened, which works only on this loop.
            await self._await_and_log(close, partial(close, self.env))
        self._run_loop = None
        if tasks := [task for task in self._close_tasks if task.get_loop() is asyncio.get_running_loop()]:
            await asyncio.wait(tasks)  # asyncio.run() would cancel them.

    def _report_run_end(self, cause: BaseException | None) -> None:
        if self._run_end_reported:
            return
        self._run_end_reported = True
        if not (self.lifecycle.closed and _only_says_closed(cause)):
            self.failure = cause
        self.lifecycle.driver_stopped(cause)
        if self.failure is not None:
            logger.error("%s.run() raised, so its episodes are aborted.", type(self.env).__name__, exc_info=cause)

    # Ctrl-Z

    def abort_for_suspension(self) -> None:
        self.lifecycle.hold_starts(True, "suspension")
        self.lifecycle.abort(None, Abort(None, "because the process was suspended (SIGTSTP)", fault=False))

    def wait_until_devices_stop(self) -> None:
        self.lifecycle.stops.repeat_for_slow_drivers()
        self.lifecycle.hooks.wait(None, HOOK_WAIT)

    def end_suspension(self) -> None:
        self.lifecycle.hold_starts(False, "suspension")

    # Closing

    def interrupted(self) -> bool:
        """Whether this is a signal handler or finalizer that broke into a call to the env."""
        return self.lifecycle.interrupted()

    def stop_episodes(self, cause: BaseException | None = None) -> None:
        """Abort the open episodes, start their hooks, and refuse further calls. Waits for nothing."""
        self.lifecycle.close(cause)
        self.stopped.set()

    def close(self, own_close: Close | None = None, /, *args: Any, **kwargs: Any) -> Any:
        """Every ``env.close()`` comes here, with the subclass's own function if there is one."""
        if own_close is None:
            return self._close(None)
        call = partial(own_close, self.env, *args, **kwargs)
        if not is_async(own_close):
            return self._close(partial(self._call_own_close, own_close, call))
        if self._own_closes.running_here:  # As `super().close()`.
            return self._own_closes.await_once(own_close, call)
        loop = asyncio._get_running_loop()
        if loop is None or self.lifecycle.stopped is messages.forked or self.lifecycle.interrupted():
            result = self._close(partial(self._run_async_close, own_close, call))
            return OptionalAwait(partial(asyncio.sleep, 0, result))
        self.stop_episodes()
        task = loop.create_task(self._close_in_task(own_close, call))
        self._close_tasks.append(task)
        return OptionalAwait(partial(asyncio.wait_for, task, None))

    def close_env(self) -> None:
        """Close the env as its class does, wait for that, and log what it raises."""
        close = type(self.env).close  # An instance may use that name for something else.
        with self._logging_errors():
            if async_close := self._async_close():
                self._close(partial(self._run_async_close, async_close, partial(async_close, self.env)))
            elif callable(close):
                close(self.env)
            else:
                self.close()

    def disown(self) -> None:
        """In a forked child: the device is the parent's."""
        self.lifecycle.disown()

    def _close(self, run_own_close: Callable[[], Any] | None) -> Any:
        if self.lifecycle.stopped is messages.forked:
            return None
        if self._own_closes.running_here:  # As `super().close()`. The outer call does the rest.
            return run_own_close() if run_own_close else None
        # Here the caller holds what the hooks need: a lock, under a signal handler; or their loop. To wait for
        # them would delay them, so another thread does.
        must_not_wait = self.lifecycle.interrupted()
        if not must_not_wait:
            self.stop_episodes()
            must_not_wait = self.lifecycle.hooks_need_this_loop()
        if must_not_wait:
            start_thread(partial(self._close, run_own_close), "close")
            return None
        hooks_returned = self.lifecycle.wait_for_hooks()
        if self.lifecycle.hooks.running_here:
            # A hook has closed the env, and must not wait for a recording's disk. The process must, so no daemon.
            with contextlib.suppress(RuntimeError):
                start_thread(self._tell_listeners_after_hooks, "close", daemon=False)
        else:
            self.lifecycle.tell_listeners_closed()
            if hooks_returned:
                self.lifecycle.workers.join(HOOK_WAIT)
        try:
            return run_own_close() if run_own_close else None
        finally:
            self._release_device()

    def _tell_listeners_after_hooks(self) -> None:
        self.lifecycle.wait_for_hooks()
        self.lifecycle.tell_listeners_closed()

    def _call_own_close(self, close: Close, call: Callable[[], Any]) -> Any:
        def wait_and_call() -> Any:
            try:
                self._wait_for_run(_UNWIND_BEFORE_OWN_CLOSE)
            finally:  # Even after Ctrl-C in that wait.
                result = call()
            return result

        return self._own_closes.call_once(close, wait_and_call)

    def _wait_for_run(self, timeout: float) -> bool:
        """False if ``run()`` is still going."""
        if self.env is threading.current_thread():
            return True
        with self._lock:  # Without it, a run() that another thread is starting would outlast the device's claim.
            if not self._started:
                return True
        if not wait_for_event(self._run_finished, 0 if self._gave_up_on_run else timeout):
            return False
        with contextlib.suppress(TypeError):  # A subclass's own ``_stop`` flag breaks join() on some Pythons.
            threading.Thread.join(self.env, timeout)
        return True

    def _release_device(self) -> None:
        # Another thread may be in the subclass's close(), still using the device. That one releases it afterwards.
        if not self._own_closes.wait_until_finished(0 if self.env is threading.current_thread() else HOOK_WAIT):
            return
        try:
            if not self._wait_for_run(UNWIND_WAIT):
                # The driver may have switched the device on during that wait, and the process may end next.
                if not self._gave_up_on_run and self.lifecycle.stops.repeat_for_slow_drivers():
                    self.lifecycle.hooks.wait(None, HOOK_GRACE)
                self._gave_up_on_run = True
                self._warn_of_stuck_run()
        finally:
            with self._lock:
                claim, self._claim = self._claim, None
            if claim:
                claim.release()
            shutdown.forget(self)
            self.released.set()

    def _warn_of_stuck_run(self) -> None:
        frame = sys._current_frames().get(self.env.ident)
        calls = [call for call in traceback.extract_stack(frame) if call.name == "run"] if frame else []
        where = f", at {calls[-1].filename}:{calls[-1].lineno}" if calls else ""
        self.lifecycle.notices.once(
            "stuck run",
            f"run() is still going {UNWIND_WAIT:g} s after close(){where}. Let EnvClosedError "
            "propagate, or have the subclass's own close() tell run() to return.",
        )

    @contextlib.contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("%s.close() raised.", type(self.env).__name__)

    # An `async def close`

    def _async_close(self) -> Close | None:
        """The subclass's own function, without the wrapper that would bring a call back to ``close`` above."""
        close = type(self.env).close
        return getattr(close, "__wrapped__", close) if is_async(close) else None

    async def _close_in_task(self, close: Close, call: Callable[[], Any]) -> Any:
        """For a caller on a loop, which runs it."""
        from ..core import aio

        await aio.call(self.lifecycle.wait_for_hooks)
        try:
            return await self._own_closes.await_once(close, call)
        finally:
            if self.env is threading.current_thread() or self.lifecycle.hooks.running_here:
                self._close(None)  # Another thread would wait for this very run() or hook.
            else:
                await asyncio.wrap_future(_in_thread(partial(self._close, None)))

    def _run_async_close(self, close: Close, call: Callable[[], Any]) -> Any:
        """For a caller that waits. It runs on the loop of ``run()`` if that still works, and else on a new one."""
        self._wait_for_run(_UNWIND_BEFORE_OWN_CLOSE)
        loop = self._run_loop
        if loop is not None and loop is not asyncio._get_running_loop():
            with contextlib.suppress(RuntimeError):  # It has just closed.
                loop.call_soon_threadsafe(self._start_close_task, close, call)
        if self._own_closes.wait_until_begun(close, _LOOP_PATIENCE if loop else 0):
            return None
        # On another thread, since this one may be running a loop, as a notebook's does.
        return wait_for_future(_in_thread(lambda: asyncio.run(self._own_closes.await_once(close, call))))

    def _start_close_task(self, close: Close, call: Callable[[], Any]) -> None:
        self._close_tasks.append(asyncio.create_task(self._await_and_log(close, call)))

    async def _await_and_log(self, close: Close, call: Callable[[], Any]) -> None:
        with self._logging_errors():
            await self._own_closes.await_once(close, call)


def _in_thread(job: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """No executor, which would refuse the job at exit."""

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    start_thread(run, "close")
    return future


def _only_says_closed(error: BaseException | None) -> bool:
    grouped = getattr(error, "exceptions", None)  # A task group gathers one from each task.
    return all(map(_only_says_closed, grouped)) if isinstance(grouped, tuple) else isinstance(error, EnvClosedError)

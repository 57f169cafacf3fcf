"""Runs ``on_episode_closed`` once for each closed episode, which holds its slot until then."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Callable

from . import messages
from .clock import Clock
from .loop_hooks import LoopHooks, running_loop
from .notices import Notices
from .records import Record
from .reports import TAKEN_AWAY, EpisodeReport
from .threads import Workers
from .waiting import Waker, here, wait

HOOK_WAIT = 10.0  # How long a caller waits for the hook of an episode that it closed, and close() for all.
HOOK_GRACE = 2.0  # How long a caller waits for the hook of an episode that something else closed.

Hook = Callable[[EpisodeReport], object]

_running: ContextVar[tuple[Record, ...]] = ContextVar("the episodes whose hooks this is in", default=())


class Hooks:
    """Shares the lifecycle's lock, which guards ``closing``. No method is called with it held.

    Args:
        find_hook: Gives the user's hook as it is now, or None if there is none.
    """

    def __init__(
        self,
        find_hook: Callable[[], Hook | None],
        on_slot_freed: Callable[[], None],
        lock: threading.RLock,
        clock: Clock,
        notices: Notices,
        workers: Workers,
    ) -> None:
        self._find_hook = find_hook
        self._on_slot_freed = on_slot_freed
        self._lock = lock
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._on_loops = LoopHooks(clock, notices, workers)
        self._watchers: dict[Record | None, set[Waker]] = {}  # By what they wait for; None is all.
        self._reported: Record | None = None
        self.closing: OrderedDict[Record, Any] = OrderedDict()  # With the thread's id or the coroutine, once begun.

    @property
    def running_here(self) -> Record | None:
        """The episode whose hook this thread or task is in."""
        return next((record for record in _running.get() if record in self.closing), None)

    @property
    def is_async(self) -> bool:
        hook = self._find_hook()
        return hook is not None and inspect.iscoroutinefunction(inspect.unwrap(hook))

    def run_elsewhere(self, records: Sequence[Record]) -> None:
        self._workers.submit([partial(self._run, record) for record in records if not record.hook_started])

    def run(self, record: Record) -> None:
        """Run the hook, and wait for it. A signal could cut it short on the main thread, and it could block a loop."""
        safe_here = threading.current_thread() is not threading.main_thread()
        if here.loop is not None:
            safe_here = safe_here and (self._find_hook() is None or self.is_async)
        self._run(record) if safe_here else self.run_elsewhere([record])
        self.wait(record, HOOK_WAIT)

    def wait(self, record: Record | None, timeout: float) -> bool:
        """Wait for one episode's hook to return, or for all. False if the time ran out."""
        if record is not None:
            if record not in self.closing:
                return True
            if record.loop is not None and here.loop is None and record.loop is running_loop():
                return False  # To block here would keep it from running.
        operation = _HookWait(self, record, self._clock.now() + timeout)
        if here.loop is None:
            self._on_loops.watch()
        try:
            wait(operation, self._clock)
        finally:
            if not operation.returned:
                self._on_loops.watch()
        return operation.returned

    def report_stuck(self) -> None:
        """Warn of the oldest hook, if it has taken too long."""
        with self._lock:
            record, runner = next(iter(self.closing.items()), (None, None))
            seconds = self._clock.now() - record.touched if record else 0.0
            if record is None or record is self._reported or seconds < HOOK_WAIT:
                return
            self._reported = record
        self._notices.rationed("stuck hook", messages.stuck_hook(record, seconds, _whereabouts(runner)))

    def _run(self, record: Record) -> None:
        report, outer, thread = record.report, _running.get(), threading.get_ident()
        assert report is not None
        with self._lock:
            if record.hook_started or record not in self.closing:
                return
            record.hook_started, self.closing[record] = True, thread
        failure, handed_on = None, False
        try:
            _running.set((record, *outer))
            hook = self._find_hook()
            result = hook(report) if hook else None
            if inspect.isawaitable(result):
                self.closing[record] = result
                self._on_loops.run(record, partial(_await, record, result), partial(self._finish, record))
                handed_on = True
        except BaseException as error:
            failure = error
        finally:
            _running.set(outer)
            if not handed_on:
                self._finish(record, failure)

    def _finish(self, record: Record, failure: BaseException | None) -> None:
        try:
            if failure is not None:
                self._notices.rationed("hook", f"on_episode_closed raised for {record.episode_id!r}.", failure)
            # After the hook: a blocked terminal may be what froze the driver, and must not delay the stop.
            if record.report and record.report.outcome in TAKEN_AWAY:
                self._notices.rationed(record.report.outcome.value, messages.taken_away(record, record.report.outcome))
        finally:
            with self._lock:
                self.closing.pop(record, None)
                self._on_slot_freed()
                for awaited in [record] if self.closing else [record, None]:
                    for waker in self._watchers.pop(awaited, ()):
                        waker()


class _HookWait:
    """The operation of waiting for hooks. It ends at its deadline too."""

    def __init__(self, hooks: Hooks, record: Record | None, deadline: float) -> None:
        self._hooks = hooks
        self._record = record
        self._waker: Waker = lambda: None
        self.deadline: float | None = deadline
        self.returned = False

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self.poll()

    def poll(self) -> bool:
        hooks, record = self._hooks, self._record
        with hooks._lock:
            self.returned = record not in hooks.closing if record else not hooks.closing
            if self.returned or hooks._clock.now() >= (self.deadline or 0):
                self.cancel(None)
                return True
            hooks._watchers.setdefault(record, set()).add(self._waker)
            return False

    def cancel(self, error: BaseException | None) -> None:
        with self._hooks._lock:
            self._hooks._watchers.get(self._record, set()).discard(self._waker)


async def _await(record: Record, hook: Awaitable[object]) -> None:
    _running.set((record,))  # In the task's own context.
    await hook


def _whereabouts(runner: Any) -> str:
    frame = sys._current_frames().get(runner) if isinstance(runner, int) else getattr(runner, "cr_frame", None)
    calls = traceback.extract_stack(frame) if frame else []
    hooks = [call for call in calls if call.name == "on_episode_closed"] or calls
    return f"at {hooks[-1].filename}:{hooks[-1].lineno}" if hooks else "and has not begun"

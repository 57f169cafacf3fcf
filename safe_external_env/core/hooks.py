"""Calls ``stop`` and then ``on_episode_closed`` for each closed episode, which holds its slot until then."""

from __future__ import annotations

import inspect
import logging
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Callable

from ..errors import EnvClosedError
from . import messages
from .clock import Clock
from .episode_state import Record
from .loop_hooks import LoopHooks, running_loop
from .notices import Notices, logger
from .reports import LEAK_OUTCOMES, EpisodeReport, Outcome
from .threads import Workers
from .waiting import Waker, awaiting_task, wait

HOOK_WAIT = 10.0  # How long a caller waits for the hook of an episode that it closed, and close() for all.
HOOK_GRACE = 2.0  # How long a caller waits for the hook of an episode that something else closed.

Hook = Callable[[EpisodeReport], object]
_STOP, _HOOK = "stop", "on_episode_closed"
_Failures = dict[str, BaseException]  # By the name of the function that raised.

# The episodes whose hooks this thread or task is in, innermost first. A hook may end another episode.
_running: ContextVar[tuple[Record, ...]] = ContextVar("running hooks", default=())


class Hooks:
    """Shares the lifecycle's lock, which guards ``closing``. A method that runs or awaits a hook needs it free.

    Args:
        find_hook: Gives the user's hook as it is now, or None if there is none.
        on_returned: Called under the lock, once for each episode and for each stand-in that repeats a ``stop``.
    """

    def __init__(
        self,
        find_hook: Callable[[], Hook | None],
        on_returned: Callable[[Record], None],
        lock: threading.RLock,
        clock: Clock,
        notices: Notices,
        workers: Workers,
    ) -> None:
        self._find_hook = find_hook
        self._on_returned = on_returned
        self._lock = lock
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._loop_hooks = LoopHooks(clock, notices, workers)
        self._wakers: dict[Record | None, set[Waker]] = {}  # By the episode that they wait for; None is all.
        self._warned_of: Record | None = None
        # The lifecycle adds each episode that closes, with None. Once its hook has begun, the value is the id of the
        # thread that runs it; and if that returns an awaitable, the awaitable.
        self.closing: OrderedDict[Record, int | Awaitable[object] | None] = OrderedDict()
        # The lifecycle adds it here too. It leaves before its outcome is logged, since a log handler may block.
        self.in_hook: dict[Record, None] = {}

    @property
    def running_here(self) -> Record | None:
        """The episode whose hook this thread or task is in."""
        return next((record for record in _running.get() if record in self.closing), None)

    def start(self, records: Sequence[Record]) -> None:
        """Have other threads run the hooks of those that have closed, and whose hooks have not begun."""
        self._workers.submit([partial(self._run, record) for record in records if self._not_begun(record)])

    def run_and_wait(self, record: Record) -> None:
        """Run the hook in this thread if that is safe, which is quickest, and else in another."""
        could_be_interrupted = threading.current_thread() is threading.main_thread()  # By a second Ctrl-C.
        may_block = record.block is not None or (self._find_hook() is not None and not self._is_async())
        would_block_a_loop = awaiting_task.loop is not None and may_block
        if could_be_interrupted or would_block_a_loop:
            self.start([record])
        else:
            self._run(record)
        self.wait(record, HOOK_WAIT)

    def wait(self, record: Record | None, timeout: float) -> bool:
        """Wait for one episode's hook to return, or for all. False if the time ran out."""
        if record is not None:
            if record not in self.closing:
                return True
            if record.loop is not None and awaiting_task.loop is None and record.loop is running_loop():
                return False  # Its hook may need this thread's loop, which a wait would block.
        if awaiting_task.loop is None:
            self._loop_hooks.watch()
        returned = False
        try:
            if record is None:
                returned = self._wait_until(lambda: not self.closing, None, timeout)
            else:
                returned = self._wait_until(lambda: record not in self.closing, record, timeout)
        finally:
            if not returned:  # No task awaits the hook any more, so its loop may stop before it is done.
                self._loop_hooks.watch()
        return returned

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        """``condition`` is asked under the lock, whenever the last hook has returned."""
        self._wait_until(condition, None, timeout)

    def need_this_loop(self, records: Sequence[Record]) -> bool:
        """Whether the hook of one of these has to run on the loop of this thread."""
        loop = running_loop()
        records = [record for record in records if loop is not None and record.loop is loop]
        stops = [record.block.stop for record in records if record.block]
        if records and (self._is_async() or any(map(inspect.iscoroutinefunction, stops))):
            return True
        # A plain function may still return a coroutine, and the only way to know is to let it run.
        self.wait_until_called(records)
        return any(inspect.isawaitable(self.closing.get(record)) for record in records)

    def wait_until_called(self, records: Sequence[Record]) -> None:
        """Wait until each hook has returned, or has given a coroutine to its loop. That needs no loop to be free."""
        give_up_at = self._clock.now() + HOOK_WAIT
        for record in records:
            if record not in _running.get():  # A hook would wait for itself.
                self._wait_until(partial(self._has_been_called, record), record, give_up_at - self._clock.now())

    def warn_if_stuck(self, unreleased: Record | None = None) -> None:
        """Warn once of the oldest hook, or else of one that runs elsewhere, if it has taken too long."""
        with self._lock:
            record = next((each for each in self.closing if each in self.in_hook or each.in_stop), unreleased)
            if record is None or record.ending is None or record is self._warned_of:
                return
            seconds = self._clock.now() - record.ending.at
            if seconds < HOOK_WAIT:
                return
            self._warned_of = record
            runner = self.closing.get(record)
        where = record.also_held if record is unreleased and record.also_held else _whereabouts(runner)
        self._notices.rationed("stuck hook", messages.stuck_hook(record, seconds, where))

    def _is_async(self) -> bool:
        hook = self._find_hook()
        return hook is not None and inspect.iscoroutinefunction(inspect.unwrap(hook))

    def _not_begun(self, record: Record) -> bool:
        """Whether it has closed, and no thread has taken its hook. One lookup, since the lock may not be held."""
        return self.closing.get(record, "not closing") is None

    def _has_been_called(self, record: Record) -> bool:
        return record not in self.closing or inspect.isawaitable(self.closing[record])

    def _run(self, record: Record) -> None:
        thread = threading.get_ident()
        with self._lock:
            if not self._not_begun(record):  # Several threads may be sent for one hook.
                return
            self.closing[record] = thread
        names = [_STOP] if record.repeats else [_STOP, _HOOK] if record.block else [_HOOK]
        self._call_in_turn(record, names, {})

    def _call_in_turn(self, record: Record, names: list[str], failures: _Failures) -> None:
        """If one gives an awaitable, this returns, and ``_awaited`` goes on with the rest."""
        outer, left_to_a_loop = _running.get(), False
        try:
            _running.set((record, *outer))
            while names:
                name = names.pop(0)
                try:
                    result = self._call_stop(record) if name == _STOP else self._call_hook(record)
                    if inspect.isawaitable(result):
                        with self._lock:
                            self.closing[record] = result
                            self._wake(record)
                        then = partial(self._awaited, record, name, names, failures)
                        self._loop_hooks.run(record, partial(_await_hook, record, result), then)
                        left_to_a_loop = True
                        return
                except BaseException as error:
                    failures[name] = error
                self._stop_returned(record)
        finally:
            _running.set(outer)
            if not left_to_a_loop:
                self._finish(record, failures)

    def _call_stop(self, record: Record) -> object:
        block = record.block
        assert block is not None
        if record.repeats:  # Two calls at once could garble each other on one serial line. But this one must come.
            self._wait_until(lambda: next(iter(block.calls), record) is record, record.repeats, HOOK_GRACE)
        return block.stop()

    def _call_hook(self, record: Record) -> object:
        assert record.report is not None
        hook = self._find_hook()
        return hook(record.report) if hook else None

    def _awaited(
        self, record: Record, name: str, names: list[str], failures: _Failures, failure: BaseException | None
    ) -> None:
        if failure is not None:
            failures[name] = failure
        self._stop_returned(record)
        if names:  # On another thread, since a plain hook would block this loop.
            self._workers.submit([partial(self._call_in_turn, record, names, failures)])
        else:
            self._finish(record, failures)

    def _stop_returned(self, record: Record) -> None:
        if record.block is not None:
            with self._lock:
                record.block.calls.pop(record, None)
                self._wake(record.repeats or record)

    def _finish(self, record: Record, failures: _Failures) -> None:
        try:
            with self._lock:
                self.in_hook.pop(record, None)
                self._on_returned(record)
            # Only now: a blocked terminal may be what froze the driver, and logging to it must neither delay the stop
            # nor keep the slot. But while it is in ``closing``, or the process could end with the line unwritten.
            for name, failure in failures.items():
                self._notices.rationed(name, f"{name} raised for {record.episode_id!r}.", failure)
            if not record.repeats:
                self._log_outcome(record)
        finally:
            with self._lock:
                self.closing.pop(record, None)
                self._wake(record)
                if not self.closing:
                    self._wake(None)

    def _log_outcome(self, record: Record) -> None:
        report = record.report
        assert report is not None
        if report.outcome in LEAK_OUTCOMES:
            self._notices.rationed(report.outcome.value, messages.leaked(record, report))
        elif report.outcome is Outcome.ABORTED:
            if isinstance(report.error, Exception) and not isinstance(report.error, EnvClosedError):
                self._notices.rationed("abort", messages.aborted(record, report))
            else:  # Somebody asked for it, as with close(), a pause or a signal. A clean stop should not warn.
                self._notices.rationed("requested abort", messages.aborted(record, report), level=logging.INFO)
        if record.caused_pause is not None:
            logger.error("%s", messages.paused_itself(record.caused_pause), exc_info=report.error)

    def _wake(self, record: Record | None) -> None:
        for waker in self._wakers.pop(record, ()):
            waker()

    def _wait_until(self, condition: Callable[[], bool], record: Record | None, timeout: float) -> bool:
        operation = _WaitForHook(self, condition, record, self._clock.now() + timeout)
        wait(operation, self._clock)
        return operation.condition_met


class _WaitForHook:
    """Done when ``condition`` holds, or at the deadline. It looks again whenever the hook of ``record`` moves on."""

    def __init__(self, hooks: Hooks, condition: Callable[[], bool], record: Record | None, deadline: float) -> None:
        self._hooks = hooks
        self._condition = condition
        self._record = record
        self._waker: Waker = lambda: None
        self._give_up_at = deadline
        self.deadline: float | None = deadline
        self.condition_met = False

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self.poll()

    def poll(self) -> bool:
        hooks = self._hooks
        with hooks._lock:
            self.condition_met = self._condition()
            if self.condition_met or hooks._clock.now() >= self._give_up_at:
                self.cancel(None)
                return True
            hooks._wakers.setdefault(self._record, set()).add(self._waker)
            return False

    def cancel(self, error: BaseException | None) -> None:
        with self._hooks._lock:
            self._hooks._wakers.get(self._record, set()).discard(self._waker)


async def _await_hook(record: Record, hook: Awaitable[object]) -> None:
    _running.set((record,))  # This runs as a task, which has a context of its own.
    await hook


def _whereabouts(runner: int | Awaitable[object] | None) -> str:
    """The line at which a hook stands, from its thread's id or its coroutine."""
    frame = sys._current_frames().get(runner) if isinstance(runner, int) else getattr(runner, "cr_frame", None)
    calls = traceback.extract_stack(frame) if frame else []
    in_hook = [call for call in calls if call.name == "on_episode_closed"] or calls
    return f"at {in_hook[-1].filename}:{in_hook[-1].lineno}" if in_hook else "and has not begun"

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
from .episode_state import EpisodeState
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
_running: ContextVar[tuple[EpisodeState, ...]] = ContextVar("running hooks", default=())


class Hooks:
    """Shares the lifecycle's lock, which guards ``closing``. A method that runs or awaits a hook needs it free.

    Args:
        find_hook: Gives the user's hook as it is now, or None if there is none.
        on_returned: Called under the lock, once for each episode and once for each repeated ``stop``.
        around_repeat: Called without the lock, before a repeated ``stop`` and again after it.
    """

    def __init__(
        self,
        find_hook: Callable[[], Hook | None],
        on_returned: Callable[[EpisodeState], None],
        around_repeat: Callable[[EpisodeState], None],
        lock: threading.RLock,
        clock: Clock,
        notices: Notices,
        workers: Workers,
    ) -> None:
        self._find_hook = find_hook
        self._on_returned = on_returned
        self._around_repeat = around_repeat
        self._lock = lock
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._loop_hooks = LoopHooks(clock, notices, workers)
        self._wakers: dict[EpisodeState | None, set[Waker]] = {}  # By the episode that they wait for; None is all.
        self._warned_of: EpisodeState | None = None
        # The lifecycle adds each episode that closes, with None. Once its hook has begun, the value is the id of the
        # thread that runs it; and if that returns an awaitable, the awaitable.
        self.closing: OrderedDict[EpisodeState, int | Awaitable[object] | None] = OrderedDict()
        # Those of them that still hold a slot. Each leaves before its outcome is logged, since logging may block.
        self.in_hook: dict[EpisodeState, None] = {}

    @property
    def running_here(self) -> EpisodeState | None:
        """The episode whose hook this thread or task is in."""
        return next((episode for episode in _running.get() if episode in self.closing), None)

    def start(self, episodes: Sequence[EpisodeState]) -> None:
        """Have other threads run the hooks of those that have closed, and whose hooks have not begun."""
        self._workers.submit([partial(self._run, episode) for episode in episodes if self._not_begun(episode)])

    def run_and_wait(self, episode: EpisodeState) -> None:
        """Run the hook in this thread if that is safe, which is quickest, and else in another."""
        could_be_interrupted = threading.current_thread() is threading.main_thread()  # By a second Ctrl-C.
        may_block = episode.block is not None or (self._find_hook() is not None and not self._is_async())
        would_block_a_loop = awaiting_task.loop is not None and may_block
        if could_be_interrupted or would_block_a_loop:
            self.start([episode])
        else:
            self._run(episode)
        self.wait(episode, HOOK_WAIT)

    def wait(self, episode: EpisodeState | None, timeout: float) -> bool:
        """Wait for one episode's hook to return, or for all. False if the time ran out."""
        if episode is not None:
            if episode not in self.closing:
                return True
            if episode.loop is not None and awaiting_task.loop is None and episode.loop is running_loop():
                return False  # Its hook may need this thread's loop, which a wait would block.
        if awaiting_task.loop is None:
            self._loop_hooks.watch()
        returned = False
        try:
            if episode is None:
                returned = self._wait_until(lambda: not self.closing, None, timeout)
            else:
                returned = self._wait_until(lambda: episode not in self.closing, episode, timeout)
        finally:
            if not returned:  # No task awaits the hook any more, so its loop may stop before it is done.
                self._loop_hooks.watch()
        return returned

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        """``condition`` is checked under the lock: at once, whenever no hook is left running, and at the timeout."""
        self._wait_until(condition, None, timeout)

    def need_this_loop(self, episodes: Sequence[EpisodeState]) -> bool:
        """Whether the hook of one of these has to run on the loop of this thread."""
        loop = running_loop()
        episodes = [episode for episode in episodes if loop is not None and episode.loop is loop]
        stops = [episode.block.stop for episode in episodes if episode.block]
        if episodes and (self._is_async() or any(map(inspect.iscoroutinefunction, stops))):
            return True
        # A plain function may still return a coroutine, and the only way to know is to let it run.
        self.wait_until_called(episodes)
        return any(inspect.isawaitable(self.closing.get(episode)) for episode in episodes)

    def wait_until_called(self, episodes: Sequence[EpisodeState]) -> None:
        """Wait until each hook has returned, or has given a coroutine to its loop. That needs no loop to be free."""
        give_up_at = self._clock.now() + HOOK_WAIT
        for episode in episodes:
            if episode not in _running.get():  # A hook would wait for itself.
                self._wait_until(partial(self._has_been_called, episode), episode, give_up_at - self._clock.now())

    def warn_if_stuck(self, unreleased: EpisodeState | None = None) -> None:
        """Warn once if the oldest hook has taken too long. ``unreleased`` waits for a hook in another process."""
        with self._lock:
            episode = next((each for each in self.closing if each in self.in_hook or each.in_stop), unreleased)
            if episode is None or episode.ending is None or episode is self._warned_of:
                return
            seconds = self._clock.now() - episode.ending.at
            if seconds < HOOK_WAIT:
                return
            self._warned_of = episode
            runner = self.closing.get(episode)
        where = episode.also_held if episode is unreleased and episode.also_held else _whereabouts(runner)
        self._notices.rationed("stuck hook", messages.stuck_hook(episode, seconds, where))

    def _is_async(self) -> bool:
        hook = self._find_hook()
        return hook is not None and inspect.iscoroutinefunction(inspect.unwrap(hook))

    def _not_begun(self, episode: EpisodeState) -> bool:
        """Whether it has closed, and no thread has taken its hook. One lookup, since the lock may not be held."""
        return self.closing.get(episode, "not closing") is None

    def _has_been_called(self, episode: EpisodeState) -> bool:
        return episode not in self.closing or inspect.isawaitable(self.closing[episode])

    def _run(self, episode: EpisodeState) -> None:
        thread = threading.get_ident()
        with self._lock:
            if not self._not_begun(episode):  # Several threads may be sent for one hook.
                return
            self.closing[episode] = thread
        names = [_STOP] if episode.repeats else [_STOP, _HOOK] if episode.block else [_HOOK]
        self._call_in_turn(episode, names, {})

    def _call_in_turn(self, episode: EpisodeState, names: list[str], failures: _Failures) -> None:
        """If one gives an awaitable, this returns, and ``_awaited`` goes on with the rest."""
        outer, left_to_a_loop = _running.get(), False
        try:
            _running.set((episode, *outer))
            while names:
                name = names.pop(0)
                try:
                    result = self._call_stop(episode) if name == _STOP else self._call_hook(episode)
                    if inspect.isawaitable(result):
                        with self._lock:
                            self.closing[episode] = result
                            self._wake(episode)
                        then = partial(self._awaited, episode, name, names, failures)
                        self._loop_hooks.run(episode, partial(_await_hook, episode, result), then)
                        left_to_a_loop = True
                        return
                except BaseException as error:
                    failures[name] = error
                self._stop_returned(episode)
        finally:
            _running.set(outer)
            if not left_to_a_loop:
                self._finish(episode, failures)

    def _call_stop(self, episode: EpisodeState) -> object:
        block = episode.block
        assert block is not None
        if episode.repeats:
            # Two calls at once could garble each other on one serial line, so it waits for the earlier ones. But not
            # for ever: one that hangs must not leave the device on.
            self._wait_until(lambda: next(iter(block.calls), episode) is episode, episode.repeats, HOOK_GRACE)
            self._around_repeat(episode)
        return block.stop()

    def _call_hook(self, episode: EpisodeState) -> object:
        assert episode.report is not None
        hook = self._find_hook()
        return hook(episode.report) if hook else None

    def _awaited(
        self, episode: EpisodeState, name: str, names: list[str], failures: _Failures, failure: BaseException | None
    ) -> None:
        if failure is not None:
            failures[name] = failure
        self._stop_returned(episode)
        if names:  # On another thread, since a plain hook would block this loop.
            self._workers.submit([partial(self._go_on, episode, names, failures)])
        else:
            self._finish(episode, failures)

    def _go_on(self, episode: EpisodeState, names: list[str], failures: _Failures) -> None:
        with self._lock:
            self.closing[episode] = threading.get_ident()
        self._call_in_turn(episode, names, failures)

    def _stop_returned(self, episode: EpisodeState) -> None:
        if episode.block is not None:
            with self._lock:
                episode.block.calls.pop(episode, None)
                self._wake(episode.repeats or episode)

    def _finish(self, episode: EpisodeState, failures: _Failures) -> None:
        try:
            with self._lock:
                self.in_hook.pop(episode, None)
                self._on_returned(episode)
            if episode.repeats:
                self._around_repeat(episode)
            # Log only now. A blocked terminal may be what froze the driver, and must neither delay the stop nor keep
            # the slot. The episode stays in ``closing`` meanwhile, or the process could end with the line unwritten.
            for name, failure in failures.items():
                self._notices.rationed(name, f"{name} raised for {episode.episode_id!r}.", failure)
            if not episode.repeats:
                self._log_outcome(episode)
        finally:
            with self._lock:
                self.closing.pop(episode, None)
                self._wake(episode)
                if not self.closing:
                    self._wake(None)

    def _log_outcome(self, episode: EpisodeState) -> None:
        report = episode.report
        assert report is not None
        if report.outcome in LEAK_OUTCOMES:
            self._notices.rationed(report.outcome.value, messages.leaked(episode, report))
        elif report.outcome is Outcome.ABORTED:
            if isinstance(report.error, Exception) and not isinstance(report.error, EnvClosedError):
                self._notices.rationed("abort", messages.aborted(episode, report))
            else:  # Somebody asked for it, as with close(), a pause or a signal. A clean stop should not warn.
                self._notices.rationed("requested abort", messages.aborted(episode, report), level=logging.INFO)
        if episode.caused_pause is not None:
            logger.error("%s", messages.paused_itself(episode.caused_pause), exc_info=report.error)

    def _wake(self, episode: EpisodeState | None) -> None:
        for waker in self._wakers.pop(episode, ()):
            waker()

    def _wait_until(self, condition: Callable[[], bool], episode: EpisodeState | None, timeout: float) -> bool:
        operation = _WaitForHook(self, condition, episode, self._clock.now() + timeout)
        wait(operation, self._clock)
        return operation.condition_met


class _WaitForHook:
    """Done when ``condition`` holds, or at the deadline. It looks again whenever the hook of ``episode`` moves on."""

    def __init__(
        self, hooks: Hooks, condition: Callable[[], bool], episode: EpisodeState | None, deadline: float
    ) -> None:
        self._hooks = hooks
        self._condition = condition
        self._episode = episode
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
            hooks._wakers.setdefault(self._episode, set()).add(self._waker)
            return False

    def cancel(self, error: BaseException | None) -> None:
        with self._hooks._lock:
            self._hooks._wakers.get(self._episode, set()).discard(self._waker)


async def _await_hook(episode: EpisodeState, hook: Awaitable[object]) -> None:
    _running.set((episode,))  # This runs as a task, which has a context of its own.
    await hook


def _whereabouts(runner: int | Awaitable[object] | None) -> str:
    """The line at which a hook stands, from its thread's id or its coroutine."""
    frame = sys._current_frames().get(runner) if isinstance(runner, int) else getattr(runner, "cr_frame", None)
    calls = traceback.extract_stack(frame) if frame else []
    in_hook = [call for call in calls if call.name == "on_episode_closed"] or calls
    return f"at {in_hook[-1].filename}:{in_hook[-1].lineno}" if in_hook else "and has not begun"

"""The state machine of an env's episodes: open -> closing (the hook runs) -> closed, under one lock.

Everything is decided under the lock and done outside it: hooks, logging and waits never hold it. Starting an episode
and asking for an action may take time, so they are operations of their own, in ``start.py`` and ``get_action.py``.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Callable

from ..errors import TooManyEpisodesError
from . import messages
from .breaker import Breaker
from .capabilities import Capabilities, Feature
from .clock import Clock
from .episode_state import Abort, Block, ByAgent, Ending, EpisodeState, Step
from .history import History, closed_error
from .hooks import HOOK_GRACE, HOOK_WAIT, Hook, Hooks
from .leases import Leases
from .listeners import Listener
from .notices import Notices, logger
from .pauses import OWN_PAUSE, Pauses
from .reaper import Reaper
from .reports import EpisodeReport, EpisodeStats, OpenEpisode, Outcome
from .slots import Slots
from .step_queue import ErrorMaker, StepQueue
from .stops import Stops
from .threads import Workers
from .turns import AgentId
from .waiting import Waker

PROPOSED, APPLIED, FALLBACK = "proposed_action", "applied_action", "fallback"  # Keys of infos.
_COUNTS = ("started", "rejected", "late_actions", "lost_steps", "unrecorded_steps", *map(str, Outcome))
_NONE: Mapping[AgentId, Any] = MappingProxyType({})


class Lifecycle:
    """The episodes of one env. Drivers call it from any thread; one sampler takes and answers steps."""

    def __init__(
        self,
        *,
        max_concurrent: int | None = None,
        on_limit: str = "raise",
        idle_timeout: float | None = None,
        action_timeout: float | None = None,
        max_aborts: int | None = None,
        find_hook: Callable[[], Hook | None] = lambda: None,
        clock: Clock | None = None,
    ) -> None:
        self.action_timeout = action_timeout
        self.clock = clock or Clock()
        self.lock = threading.RLock()  # Re-entrant: some methods call others, and ``interrupted`` asks who holds it.
        self.notices = Notices(self.clock)
        self.workers = Workers()
        self.open: OrderedDict[str, EpisodeState] = OrderedDict()
        self.hooks = Hooks(
            find_hook, self._hook_returned, self._around_repeat, self.lock, self.clock, self.notices, self.workers
        )
        self.slots = Slots(max_concurrent, on_limit, self.open, self.hooks.in_hook)
        self.stops = Stops(self.lock, self.clock, self.hooks, self.open, self._close_as_aborted, max_concurrent == 1)
        self.leases = Leases(idle_timeout)
        self.reaper = Reaper(
            self.lock,
            self.clock,
            self.workers,
            self.leases,
            has_work=lambda: bool(self.open),
            reap=self._close_as_reaped,
            abort=self._close_as_aborted,
            start_hooks=self.hooks.start,
        )
        self.pauses = Pauses()
        self._breaker = Breaker(max_aborts)
        self.history = History()
        self.step_queue = StepQueue(self.lock, self.clock)
        self.capabilities = Capabilities()
        self.listeners: list[Listener] = []
        # Set once the env is closed, or its run() has ended. It makes the error that every call then raises.
        self.stopped: ErrorMaker | None = None
        self.closed = False
        self.closed_in_order = False  # By a call of close(), and not by a signal or an exception.
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._stop_wakers: list[Waker] = []
        self._repeated_stops_for_close = False

    # The driver's calls that never wait for the sampler

    def keep_alive(self, episode_id: str) -> None:
        with self.lock:
            self.renew(episode_id)

    def credit(
        self, episode_id: str, rewards: Mapping[AgentId, float], infos: ByAgent, endings: Mapping[AgentId, bool] = _NONE
    ) -> None:
        with self.lock:
            episode = self.renew(episode_id)
            all_kept = episode.turn_buffer.credit(rewards, infos)
            if endings:
                episode.turn_buffer.flag_done(endings)
            for listener in self.listeners:
                listener.credited(episode, rewards, infos, endings)
        if not all_kept:
            self.notices.once("late reward", messages.late_reward(episode_id))

    def replace_actions(self, episode_id: str, actions: ByAgent) -> None:
        with self.lock:
            episode = self.renew(episode_id)
            given = episode.last_action.given
            if given is None or not actions.keys() <= given.keys():
                raise messages.nothing_to_replace(episode_id, given)
            episode.last_action.replaced(actions)
            episode.turn_buffer.credit({}, {key: {PROPOSED: given[key], APPLIED: actions[key]} for key in actions})
            for listener in self.listeners:
                listener.replaced(episode, actions, False)

    def replace_with_fallback(self, episode_id: str, fallback: ByAgent) -> None:
        """The last action was handed over in time, but reached the device too late."""
        with self.lock:
            episode = self.renew(episode_id)
            self.capabilities.require(Feature.FALLBACKS)
            given = episode.last_action.given
            if given is None or fallback.keys() != given.keys():
                raise messages.misplaced_fallback()
            self.note_fallback(episode, fallback, self.clock.now())
            for listener in self.listeners:
                listener.replaced(episode, fallback, True)

    def end(self, episode_id: str, observations: ByAgent, truncated: bool) -> None:
        with self.lock:
            episode = self.renew(episode_id)
            self.close_episode(
                episode, Outcome.ENDED, "by end_episode()", observations=observations, terminated=not truncated
            )
        self.hooks.run_and_wait(episode)

    def end_as_aborted(self, episode_id: str, observations: ByAgent, why: Abort) -> None:
        """An abort that may come with last observations."""
        with self.lock:
            episode = self.renew(episode_id)
            self.close_episode(
                episode, why.outcome, why.reason, error=why.error, fault=why.fault, observations=observations
            )
        self.hooks.run_and_wait(episode)

    def note_unreceived(self, episode_id: str) -> None:
        """The last action never reached whoever was to apply it, so it does not count as a step."""
        with self.lock:
            last_action = self.renew(episode_id).last_action
            last_action.unreceived = last_action.given is not None

    # ``with`` blocks, and starts that fail

    def enter_block(self, episode: EpisodeState, stop: Callable[[], object] | None) -> None:
        """Raises if the episode has closed already: the driver would switch on a device that nothing switches off."""
        with self.lock:
            self.raise_if_stopped()
            now = self.clock.now()
            self.reaper.reap_if_expired(episode, now)
            if episode.ending is not None:
                raise closed_error(episode.ending, now)
            if stop is not None and episode.block is None:
                # An override made the start on another thread, which got no ``stop`` and so waited for no device.
                episode.block = Block(stop)
                if earlier := self.stops.being_stopped(episode):
                    raise messages.being_stopped(earlier)
            if episode.block is not None:
                episode.block.driver = threading.get_ident()

    def leave_block(self, episode: EpisodeState, error: BaseException | None) -> bool:
        """See that ``episode`` is closed, its device stopped, and its hook has returned. True if this aborted it."""
        if self.interrupted():
            self.leave_block_soon(episode, error)
            return False
        try:
            return self._leave_block(episode, error)
        except (KeyboardInterrupt, SystemExit):  # It may have come between making a call due and starting it.
            with self.lock:
                closing = list(self.hooks.closing)
            self.hooks.start(closing)
            raise

    def leave_block_soon(self, episode: EpisodeState, error: BaseException | None) -> None:
        """For a caller that may neither wait nor take the lock."""
        self.workers.submit([partial(self._leave_block, episode, error)])

    def _leave_block(self, episode: EpisodeState, error: BaseException | None) -> bool:
        repeat: EpisodeState | None = None
        later: Sequence[EpisodeState] = ()
        if episode.block is not None and self.stopped is not messages.forked:
            with self.lock:
                if episode.ending is not None:  # The driver may have switched the device on since the first call.
                    repeat, later = self.stops.repeat(episode)
                episode.block.driver = None
        aborted = self.abort_and_wait([episode], Abort(error, "because its `with` block was left without end()"))
        # Ctrl-C may have come between an earlier close and the start of its hook.
        self.hooks.start([episode, *later])
        if repeat is not None:
            self.hooks.run_and_wait(repeat)
        if self.hooks.running_here is not episode:
            self.hooks.wait(episode, HOOK_GRACE)
        return aborted

    def start_failed(self, episode: EpisodeState, error: BaseException | None) -> None:
        """An attempt to open it is given up. With Ctrl-C, that can happen just after the episode has opened."""
        with self.lock:
            if episode.opened_at is None:
                if isinstance(error, TooManyEpisodesError):
                    self._counts["rejected"] += 1
                for listener in self.listeners:
                    listener.start_failed(episode)
                return
        self.abort_and_wait([episode], Abort(error))

    # Aborting

    def abort(self, episodes: Sequence[EpisodeState] | None, why: Abort) -> None:
        """Abort these episodes, or all that are open. Returns at once; the hooks run on other threads."""
        with self.lock:
            self._close_as_aborted(list(self.open.values()) if episodes is None else episodes, why)
            if episodes is None:  # Ctrl-C may have come between an earlier close and the start of its hook.
                episodes = list(self.hooks.closing)
        self.hooks.start(episodes)

    def abort_and_wait(self, episodes: Sequence[EpisodeState], why: Abort) -> bool:
        """For the episodes' own driver, which waits for the first one's hook. False if none was open."""
        with self.lock:
            aborted = self._close_as_aborted(episodes, why)
        if aborted:
            self.hooks.start(aborted[1:])
            self.hooks.run_and_wait(aborted[0])
        return bool(aborted)

    # Pausing

    def set_pause(self, source: str, reason: str | None) -> None:
        """Pause the env, or with no reason lift the pause of that source. It may be called under the lock."""
        with self.lock:
            if source == OWN_PAUSE and reason is None:
                self.reset_aborts()
            if self.pauses.reasons.get(source) == reason:
                return
            if reason is None:
                del self.pauses.reasons[source]
            else:
                self.pauses.reasons[source] = reason
            self.recheck_starts()
            for listener in self.listeners:
                listener.pauses_changed()

    def reset_aborts(self) -> None:
        """Count towards ``max_aborts`` from zero again."""
        with self.lock:
            self._breaker.in_a_row = 0

    def pause_reasons(self) -> dict[str, str]:
        """The reason for each pause, by its source."""
        with self.lock:
            return dict(self.pauses.reasons)

    @property
    def starts_held(self) -> bool:
        return bool(self.pauses.holds)

    def hold_starts(self, held: bool, source: str = "sampler") -> None:
        """While any source holds them, starts wait. That counts against no timeout, and ``resume`` does not end it.

        It may be called under the lock.
        """
        with self.lock:
            if held == (source in self.pauses.holds):
                return
            self.pauses.hold(source, held, self.clock.now())
            if not held:
                self.recheck_starts()
            for listener in self.listeners:
                listener.pauses_changed()

    def recheck_starts(self) -> None:
        with self.lock:
            self.pauses.wake_all()
            self.slots.wake_whole_line()  # A paused start leaves the line, where it would hold up the others.

    def pause(self, abort: bool, wait: bool = True) -> None:
        """The env's own pause. One by ``max_aborts`` keeps its reason."""
        if self.interrupted():
            self.workers.submit([partial(self.pause, abort, wait=False)])
            return
        with self.lock:
            self.set_pause(OWN_PAUSE, self.pauses.reasons.get(OWN_PAUSE, "pause() was called"))
        if abort:
            self.abort_for_pause(lambda episode: True, wait)
        logger.info("The env is paused.")

    def abort_for_pause(self, which: Callable[[EpisodeState], bool], wait: bool) -> None:
        """Abort those open episodes. With ``wait``, return when their hooks have, unless that would block them."""
        if self.interrupted():
            self.workers.submit([partial(self.abort_for_pause, which, False)])
            return
        with self.lock:
            why = Abort(None, "because of a pause", fault=False)
            self._close_as_aborted(list(filter(which, self.open.values())), why)
            closing = list(filter(which, self.hooks.closing))
        self.hooks.start(closing)
        if not wait or self.hooks.running_here:  # Two hooks that paused would wait for each other.
            return
        give_up_at = self.clock.now() + HOOK_WAIT
        self.hooks.wait_until_called(closing)
        for episode in closing:
            self.hooks.wait(episode, give_up_at - self.clock.now())

    def resume(self) -> None:
        self.set_pause(OWN_PAUSE, None)
        logger.info("The env is resumed.")

    # Stopping

    def close(self, cause: BaseException | None = None) -> None:
        """Abort every episode, and answer all blocked and later calls with ``EnvClosedError``."""
        why = Abort(cause, "because the env was closed")
        with self.lock:
            if not self.stopped:
                self.closed_in_order = cause is None
            self.closed = True
            self._stop(messages.env_closed)
            self._close_as_aborted(list(self.open.values()), why)
        self.abort(None, why)

    def driver_stopped(self, cause: BaseException | None) -> None:
        """As ``close``, with ``DriverStoppedError``. ``cause`` is what ``run()`` raised."""
        why, make_error = Abort(cause, "because run() returned"), messages.driver_stopped(cause)
        with self.lock:
            if not self.closed:
                self._stop(make_error)
            self._close_as_aborted(list(self.open.values()), why)
        self.abort(None, why)

    def wait_for_hooks(self) -> bool:
        """After a stop: wait for the hooks, and only then let the sampler hear of the stop. False if one is stuck."""
        # A hook that closes the env waits for no other, since two hooks that did so would wait for each other.
        returned = True
        if self.hooks.running_here is None:
            if not self._repeated_stops_for_close:  # By a later close(), another env may be using the device.
                self.stops.repeat_for_slow_drivers()
                self._repeated_stops_for_close = self.closed
            returned = self.hooks.wait(None, HOOK_WAIT)
        with self.lock:
            assert self.stopped is not None
            self.step_queue.end(self.stopped)
        if not returned:
            self.warn_of_stuck_hooks()
        return returned

    def hooks_need_this_loop(self) -> bool:
        """After a stop: whether a hook must run on this thread's asyncio loop, so that to wait here would block it."""
        with self.lock:
            episodes = [*self.open.values(), *self.hooks.closing]
        return self.hooks.need_this_loop(episodes)

    def tell_listeners_closed(self) -> None:
        for listener in list(self.listeners):
            try:
                listener.env_closed()
            except Exception:  # The device must still be released.
                logger.exception("%s failed to close.", type(listener).__name__)

    def on_stop(self, waker: Waker) -> None:
        """Call ``waker`` once, when the env is closed or its ``run()`` ends."""
        with self.lock:
            if self.stopped:
                waker()
            else:
                self._stop_wakers.append(waker)

    def disown(self) -> None:
        """In a forked child: the episodes and their hooks are the parent's, and every call raises."""
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.closed, self.stopped = True, messages.forked
        self.open.clear()
        self.hooks.closing.clear()
        self.hooks.in_hook.clear()
        self.stops.unfinished.clear()
        self.slots.line.clear()
        self.pauses.waiting.clear()
        self.listeners.clear()
        self.step_queue.unread.clear()
        self.step_queue.unanswered.clear()
        self.step_queue.end(messages.forked)

    def interrupted(self) -> bool:
        """Whether this thread is in a signal handler or finalizer that broke into code which holds one of our locks.

        To go on would change the tables under the interrupted code, and to wait for a hook would deadlock.
        """
        locked: bool = self.lock._is_owned()  # type: ignore[attr-defined]
        return locked or self.workers.needs_this_thread() or self.notices.locked_here()

    # The sampler's other calls, and questions

    def set_capabilities(self, capabilities: Capabilities) -> None:
        """Refuse what the sampler lacks from now on. Raises if the driver has done any of it already."""
        with self.lock:
            for episode in self.open.values():
                capabilities.check_start(episode)
            for step in self.step_queue.unread:
                episode, call = step.episode, step.episode.progress.call
                fell_back = step.late or episode.last_action.fallbacks_in_a_row > 0
                may_fall_back = call is not None and call.has_fallback
                capabilities.check_start(episode)
                capabilities.check_step([episode], step.actions is not None, fell_back or may_fall_back)
            self.capabilities = capabilities
            self._stop_if_enough_episodes()

    def listen(self, listener: Listener) -> None:
        with self.lock:
            self.listeners.append(listener)

    def release_slot(self, episode: EpisodeState) -> None:
        with self.lock:
            self.slots.release(episode)

    def count(self, name: str, number: int) -> None:
        """Add to a field of ``EpisodeStats``."""
        with self.lock:
            self._counts[name] += number

    def stats(self) -> EpisodeStats:
        with self.lock:
            return EpisodeStats(
                open=len(self.open),
                waiting=self.waiting_starts,
                unread_steps=len(self.step_queue.unread),
                paused=bool(self.pauses.reasons),
                **self._counts,
            )

    def open_episodes(self) -> list[OpenEpisode]:
        """Oldest first."""
        with self.lock:
            episodes = list(self.open.values())
        now = self.clock.now()
        return [episode.describe(now) for episode in episodes]

    def leaks(self) -> tuple[dict[str, int], OpenEpisode | None]:
        """Episodes that were reaped or evicted, by the line that started them; and the idlest open one."""
        with self.lock:
            idlest = self.leases.idlest
            return dict(self.history.leaks), idlest.describe(self.clock.now()) if idlest else None

    def warn_of_stuck_hooks(self) -> None:
        with self.lock:
            unreleased = next(iter(self.slots.awaiting_release), None)
        self.hooks.warn_if_stuck(unreleased)

    # Transitions and checks, for the operations. The caller holds the lock.

    @property
    def waiting_starts(self) -> int:
        return len(self.slots.line) + len(self.pauses.waiting)

    def raise_if_stopped(self) -> None:
        if self.stopped:
            raise self.stopped()

    def check_start(self, episode: EpisodeState) -> None:
        self.raise_if_stopped()
        if episode.episode_id in self.open:
            raise messages.already_started(self.open[episode.episode_id])
        if episode.episode_id in self.history.closed:
            raise self.history.error(episode.episode_id, self.clock.now())
        self.capabilities.check_start(episode)

    def open_episode(self, episode: EpisodeState) -> None:
        now = self.clock.now()
        episode.opened_at = now
        self.open[episode.episode_id] = episode
        self._counts["started"] += 1
        self.leases.renew(episode, now)
        self.slots.opened(episode)
        for listener in self.listeners:
            listener.opened(episode, now)

    def renew(self, episode_id: str) -> EpisodeState:
        """The open episode of that id, with a fresh lease. Each call of the driver's begins here."""
        if self.stopped:
            raise self.stopped()
        now = self.clock.now()
        try:
            episode = self.open[episode_id]
        except (KeyError, TypeError):  # The second is for an id that has no hash, such as a list.
            raise self.history.error(episode_id, now) from None
        if episode.progress.pending is None:  # Otherwise another caller waits for its action, and that call renews it.
            if self.leases.expired(episode, now):
                self.reaper.reap_if_expired(episode, now)
                raise self.history.error(episode_id, now)
            self.leases.renew(episode, now)
        return episode

    def note_fallback(self, episode: EpisodeState, fallback: ByAgent, since: float) -> None:
        episode.last_action.fell_back(fallback, since)
        episode.turn_buffer.credit({}, {agent_id: {FALLBACK: True} for agent_id in fallback})
        self._counts["late_actions"] += 1

    def close_episode(
        self,
        episode: EpisodeState,
        outcome: Outcome,
        reason: str,
        *,
        error: BaseException | None = None,
        raised: bool = False,
        fault: bool = True,
        observations: ByAgent = _NONE,
        terminated: bool = False,
    ) -> None:
        """Move it from open to closing. Every episode closes here. The caller starts its hook, without the lock."""
        # A step whose action never reached the driver does not count.
        unreceived = episode.progress.pending or episode.last_action.unreceived
        steps = episode.progress.made - 1 if unreceived else episode.progress.made
        self._queue_last_step(episode, outcome, observations, terminated)

        now, count = self.clock.now(), outcome.value
        duration = now - (episode.opened_at or 0.0)
        total_reward = episode.turn_buffer.total_reward
        report = EpisodeReport(episode.episode_id, outcome, steps, total_reward, duration, error, episode.started_at)
        ending = Ending(report, reason, now, raised, fault)
        # Python handles Ctrl-C only at a call or a loop's turn. There is none in these six lines, so the episode is
        # always in exactly one table, and counted once.
        episode.ending = ending
        self.hooks.closing[episode] = self.hooks.in_hook[episode] = None
        del self.open[episode.episode_id]
        if episode in self.leases.idle:
            del self.leases.idle[episode]
        self._counts[count] += 1

        self.stops.closed(episode)
        self.reaper.unwatch_task(episode)
        self.history.add(ending)
        if fault and not self.stopped and self._breaker.trips_at(report):
            episode.caused_pause = messages.too_many_aborts(self._breaker.in_a_row, episode, report)
        for listener in self.listeners:
            listener.closed(episode, observations, terminated, now)
        if episode.caused_pause is not None:
            self.set_pause(OWN_PAUSE, episode.caused_pause)
        self._stop_if_enough_episodes()

    def _queue_last_step(
        self, episode: EpisodeState, outcome: Outcome, observations: ByAgent, terminated: bool
    ) -> None:
        """Wake a call that waits for an action, and give the sampler the step that ends the episode."""
        progress, last_action = episode.progress, episode.last_action
        unanswered: ByAgent = {}
        if progress.pending and progress.call:
            progress.call.deliver(episode, {})  # Only to wake the call, which then finds ``ending`` set and raises.
            if self.step_queue.withdraw(progress.pending):
                episode.turn_buffer.retract(progress.pending.turns)
                last_action.taken_back(progress.pending)
            else:
                unanswered = progress.pending.turns
        elif last_action.unreceived:
            unanswered = last_action.given or {}
        progress.end_waiting()
        turns = episode.turn_buffer.finish(
            observations, terminated=terminated, abandoned=outcome is not Outcome.ENDED, unanswered=unanswered
        )
        if turns:  # There are none if no agent has acted.
            last = Step(episode, turns, progress.made, last=True, applied=last_action.applied, late=last_action.late)
            self.step_queue.put(last)

    def _close_as_reaped(self, episode: EpisodeState) -> None:
        self.close_episode(episode, Outcome.REAPED, f"after idle_timeout={self.leases.length:g} s with no call")

    def _close_as_aborted(self, episodes: Sequence[EpisodeState], why: Abort) -> list[EpisodeState]:
        """Returns those that it closed. One whose lease had ended is reaped instead."""
        now, aborted = self.clock.now(), []
        reason = f"by {messages.brief(why.error)}" if why.error is not None and episodes else why.reason
        for episode in episodes:
            if episode.opened_at is None:  # It was admitted, and is waiting for a slot.
                episode.withdrawn = True
                self.recheck_starts()
            elif self.open.get(episode.episode_id) is episode and not self.reaper.reap_if_expired(episode, now):
                self.close_episode(episode, why.outcome, reason, error=why.error, raised=why.raised, fault=why.fault)
                aborted.append(episode)
        return aborted

    def _hook_returned(self, episode: EpisodeState) -> None:
        if episode.block is not None:
            self.stops.call_returned(episode.repeats or episode)
            self.pauses.wake_all()  # Starts that wait for the device are among these, or else in line.
        if episode.repeats:
            self.slots.wake_line()
            return
        self.slots.hook_returned(episode)
        for listener in self.listeners:
            listener.hook_returned(episode)

    def _around_repeat(self, episode: EpisodeState) -> None:
        self.stops.abort_in_other_envs(episode)

    def _stop(self, make_error: ErrorMaker) -> None:
        self.stopped = make_error
        self.slots.wake_whole_line()
        self.pauses.wake_all()
        self.reaper.wake()
        while self._stop_wakers:
            self._stop_wakers.pop()()

    def _stop_if_enough_episodes(self) -> None:
        """For ``play(episodes=n)``. To stop a moment later would let the driver begin one more."""
        enough, closed_so_far = self.capabilities.episodes, self._counts["started"] - len(self.open)
        if enough is not None and closed_so_far >= enough and not self.stopped:
            self.closed = self.closed_in_order = True
            self._stop(messages.env_closed)
            self.step_queue.end(messages.env_closed)

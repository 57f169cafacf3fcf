"""The state machine: open -> closing (the hook runs) -> closed, under one lock.

Everything is decided under the lock and done outside it: hooks, logging and waits never hold it. Starting an
episode and asking for an action may take time, so they are operations, in ``starting`` and ``asking``.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import Callable

from ..errors import InvalidStepError
from . import messages
from .capabilities import Capabilities
from .clock import Clock, Signal
from .history import History
from .hooks import HOOK_GRACE, HOOK_WAIT, Hook, Hooks
from .leases import Leases
from .loop_hooks import running_loop
from .notices import Notices
from .records import ByAgent, Record, Step
from .reports import EpisodeReport, EpisodeStats, OpenEpisode, Outcome
from .slots import Slots
from .step_queue import ErrorMaker, StepQueue
from .threads import Workers
from .turns import AgentId

PROPOSED, APPLIED, FALLBACK = "proposed_action", "applied_action", "fallback"  # Keys of infos.
_REAP_AT_ONCE = 100  # So that a mass expiry does not keep live episodes from the lock.


class Lifecycle:
    """The episodes of one env. Drivers call it from any thread; one sampler takes and answers steps."""

    def __init__(
        self,
        *,
        max_concurrent: int | None = None,
        on_limit: str = "raise",
        idle_timeout: float | None = None,
        action_timeout: float | None = None,
        find_hook: Callable[[], Hook | None] = lambda: None,
        clock: Clock | None = None,
    ) -> None:
        self.action_timeout = action_timeout
        self.clock = clock or Clock()
        self.notices = Notices(self.clock)
        self.workers = Workers()
        self.lock = threading.RLock()  # Re-entrant so that ``interrupted`` can tell who holds it.
        self.open: OrderedDict[str, Record] = OrderedDict()
        self.hooks = Hooks(find_hook, lambda: self.slots.wake(), self.lock, self.clock, self.notices, self.workers)
        self.slots: Slots = Slots(max_concurrent, on_limit, self.open, self.hooks.closing)
        self.leases = Leases(idle_timeout)
        self.history = History()
        self.step_queue = StepQueue(self.lock, self.clock)
        self.capabilities = Capabilities()
        self.counts = dict.fromkeys(["started", "late_actions", "lost_steps", *map(str, Outcome)], 0)
        self.stopped: ErrorMaker | None = None  # What every call raises from now on.
        self.closed = False
        self.listeners: list[Callable[[Record], object]] = []  # Told of each close, under the lock.
        self._reaper: Signal | None = None
        self._expired: list[Record] = []  # Closed; the reaper is to start their hooks.

    # The driver's calls that never wait for the sampler

    def keep_alive(self, episode_id: str) -> None:
        with self.lock:
            self.renew(episode_id)

    def credit(
        self,
        episode_id: str,
        rewards: Mapping[AgentId, float],
        infos: ByAgent,
        endings: Mapping[AgentId, bool] | None = None,
    ) -> None:
        with self.lock:
            ledger = self.renew(episode_id).ledger
            kept = ledger.credit(rewards, infos)
            if endings:
                ledger.flag_done(endings)
        if not kept:
            self.notices.once(
                "late reward",
                f"Episode {episode_id!r} logged a reward for an agent that finished in an earlier step, so "
                "it is not trained on. Log an agent's last reward with its done flag, or flag it later.",
            )

    def replace_actions(self, episode_id: str, actions: ByAgent) -> None:
        with self.lock:
            record = self.renew(episode_id)
            given = record.given
            if given is None or not actions.keys() <= given.keys():
                last = "there is none" if given is None else f"it had only the agents {list(given)}"
                raise InvalidStepError(
                    f"log_applied replaces the last action of episode {episode_id!r}, but {last}. Call it after "
                    "get_action, and before the next observation."
                )
            record.applied = {**(record.applied or {}), **actions}
            record.ledger.credit({}, {key: {PROPOSED: given[key], APPLIED: actions[key]} for key in actions})

    def end(self, episode_id: str, observations: ByAgent, truncated: bool) -> None:
        with self.lock:
            record = self.renew(episode_id)
            self.close_episode(record, Outcome.ENDED, "by end_episode()", None, observations, not truncated)
        self.hooks.run(record)

    def leave(self, record: Record, error: BaseException | None) -> bool:
        """See to it that ``record`` is closed and its hook has returned. True if this call aborted it."""
        if self.interrupted():
            self.abort_soon(record, error)
            return False
        aborted = self.abort_own([record], error, "because its `with` block was left without end()")
        self.hooks.run_elsewhere([record] if record.report else [])  # If Ctrl-C came between the two.
        if self.hooks.running_here is not record:
            self.hooks.wait(record, HOOK_GRACE)
        return aborted

    def abort_soon(self, record: Record, error: BaseException | None) -> None:
        """For a caller that may neither wait nor take the lock."""
        self.workers.submit([partial(self.abort_own, [record], error)])

    def abort_own(self, records: Sequence[Record], error: BaseException | None, reason: str = "") -> bool:
        """Abort those of the caller's episodes that are open, and wait for the first one's hook."""
        with self.lock:
            records = self._close_as_aborted(records, error, reason)
        if records:
            self.hooks.run_elsewhere(records[1:])
            self.hooks.run(records[0])
        return bool(records)

    # The sampler's and the owner's calls

    def impose(self, capabilities: Capabilities) -> None:
        """Apply a sampler's refusals from now on, and to what the driver has done already."""
        with self.lock:
            for record in self.open.values():
                capabilities.check_start(record)
            for step in self.step_queue.unread:
                record = step.episode
                fallback = step.late or record.late_run > 0 or bool(record.request and record.request.has_fallback)
                capabilities.check_start(record)
                capabilities.check_step([record], step.actions is not None, fallback)
            self.capabilities = capabilities
            self._stop_if_enough()

    def abort(self, records: Sequence[Record] | None, error: BaseException | None, reason: str = "") -> None:
        """Abort these episodes, or all that are open. The hooks run on other threads."""
        with self.lock:
            self._close_as_aborted(list(self.open.values()) if records is None else records, error, reason)
            # Ctrl-C can land between a close and its hook, so every closing episode is offered again.
            records = list(self.hooks.closing) if records is None else [r for r in records if r.report]
        self.hooks.run_elsewhere(records)

    def close(self, cause: BaseException | None = None) -> None:
        """Abort every episode, and answer all blocked and later calls with ``EnvClosedError``."""
        with self.lock:
            self.closed = True
            self._stop(messages.env_closed)
            self._close_as_aborted(list(self.open.values()), cause, "because the env was closed")
        self.abort(None, None)

    def driver_stopped(self, cause: BaseException | None) -> None:
        """As ``close``, with ``DriverStoppedError``. ``cause`` is what ``run()`` raised."""
        make_error = messages.driver_stopped(cause)
        with self.lock:
            if not self.closed:
                self._stop(make_error)
            self._close_as_aborted(list(self.open.values()), cause, "because run() returned")
        self.abort(None, None)

    def wait_for_hooks(self) -> bool:
        """After a stop: wait for the hooks, then let the sampler hear of it. False if a hook is stuck."""
        # Called from a hook, this must wait for no other: that one may be in here too.
        returned = bool(self.hooks.running_here) or self.hooks.wait(None, HOOK_WAIT)
        with self.lock:
            assert self.stopped is not None
            self.step_queue.end(self.stopped)
        if not returned:
            self.hooks.report_stuck()
        return returned

    def disown(self) -> None:
        """In a forked child: the episodes and their hooks are the parent's, and every call raises."""
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.closed, self.stopped = True, messages.forked
        for table in (
            self.open,
            self.hooks.closing,
            self.slots.line,
            self.step_queue.unread,
            self.step_queue.unanswered,
        ):
            table.clear()
        self.step_queue.end(messages.forked)

    def interrupted(self) -> bool:
        """Whether this thread is in a signal handler or finalizer that broke into what a hook needs."""
        locked: bool = self.lock._is_owned()  # type: ignore[attr-defined]
        return locked or self.workers.needs_this_thread() or self.notices.locked_here()

    def hooks_need_this_loop(self) -> bool:
        loop = running_loop()
        if loop is None or not self.hooks.is_async:
            return False
        with self.lock:
            return any(record.loop is loop for record in chain(self.open.values(), self.hooks.closing))

    def stats(self) -> EpisodeStats:
        with self.lock:
            queues = {"waiting": len(self.slots.line), "unread_steps": len(self.step_queue.unread)}
            return EpisodeStats(open=len(self.open), rejected=self.slots.rejected, **queues, **self.counts)

    def open_episodes(self) -> list[OpenEpisode]:
        """Oldest first."""
        with self.lock:
            records = list(self.open.values())
        now = self.clock.now()
        return [record.describe(now) for record in records]

    # Transitions. The caller holds the lock.

    def admit(self, record: Record) -> None:
        record.began = record.touched = self.clock.now()
        self.open[record.episode_id] = record
        self.counts["started"] += 1
        self.leases.renew(record, record.began)

    def renew(self, episode_id: str) -> Record:
        """The open episode of that id, with a fresh lease."""
        if self.stopped:
            raise self.stopped()
        now = self.clock.now()
        try:
            record = self.open[episode_id]
        except (KeyError, TypeError):
            raise self.history.error(episode_id, now) from None
        if record.pending is None:
            if now - record.touched >= self.leases.length and self.expire(record, now):
                raise self.history.error(episode_id, now)
            self.leases.renew(record, now)
        return record

    def mark_late(self, record: Record, fallback: ByAgent) -> None:
        record.applied = fallback
        record.ledger.credit({}, {agent_id: {FALLBACK: True} for agent_id in fallback})
        record.late_run += 1
        self.counts["late_actions"] += 1

    def close_episode(
        self,
        record: Record,
        outcome: Outcome,
        reason: str,
        error: BaseException | None = None,
        observations: ByAgent = MappingProxyType({}),
        terminated: bool = False,
    ) -> None:
        """Move it from open to closing. The caller sees to its hook, once the lock is released."""
        unanswered: ByAgent = {}
        pending, request = record.pending, record.request
        if pending and request:
            request.deliver(record, {})
            if self.step_queue.withdraw(pending):
                record.ledger.retract(pending.turns)
                record.applied = pending.applied
            else:
                unanswered = pending.turns
        record.pending = record.request = None
        turns = record.ledger.finish(
            observations, terminated=terminated, abandoned=outcome is not Outcome.ENDED, unanswered=unanswered
        )
        if turns:
            late = record.late_run > 0 and record.applied is not None
            self.step_queue.put(Step(record, turns, record.steps, True, applied=record.applied, late=late))

        now = record.touched = self.clock.now()
        record.steps -= pending is not None
        record.reason = reason
        episode_id, earned, counter = record.episode_id, record.ledger.total_reward, outcome.value
        report = EpisodeReport(episode_id, outcome, record.steps, earned, now - record.began, error, record.started_at)
        # No call from here to the count, so that Ctrl-C cannot come between these lines.
        record.report = report
        self.hooks.closing[record] = None
        del self.open[episode_id]
        if record in self.leases.idle:
            del self.leases.idle[record]
        self.counts[counter] += 1
        self.history.add(record, outcome, now)
        for listener in self.listeners:
            listener(record)
        if self.capabilities.closed:
            self.capabilities.closed(record)
        self._stop_if_enough()

    def _close_as_aborted(self, records: Sequence[Record], error: BaseException | None, reason: str) -> list[Record]:
        now, aborted = self.clock.now(), []
        if error is not None and records:
            reason = f"by {messages.brief(error)}"
        for record in records:
            if self.open.get(record.episode_id) is record and not self.expire(record, now):
                self.close_episode(record, Outcome.ABORTED, reason, error)
                aborted.append(record)
        return aborted

    def _stop(self, make_error: ErrorMaker) -> None:
        self.stopped = make_error
        for waker in self.slots.line.values():
            waker()
        if self._reaper:
            self._reaper.put()

    def _stop_if_enough(self) -> None:
        enough = self.capabilities.episodes
        if enough is not None and not self.stopped and self.counts["started"] - len(self.open) >= enough:
            self.closed = True
            self._stop(messages.env_closed)
            self.step_queue.end(messages.env_closed)

    # Reaping

    def ensure_reaper(self) -> None:
        if self.leases.length < math.inf and self._reaper is None and not self.workers.spawn(self._reap, "reaper"):
            raise RuntimeError("Cannot start the thread that reaps episodes: the system has none left.")

    def expire(self, record: Record, now: float) -> bool:
        """Expiry is final, whoever notices first. The reaper is due as well, so nothing needs to wake it."""
        if not self.leases.expired(record, now):
            return False
        self._expired.append(record)
        self.close_episode(record, Outcome.REAPED, f"after idle_timeout={self.leases.length:g} s with no call")
        return True

    def _reap(self) -> None:
        signal = Signal()
        with self.lock:
            if self._reaper:
                return  # Two starts came at once.
            self._reaper = signal
        while True:
            with self.lock:
                now = self.clock.now()
                for _ in range(_REAP_AT_ONCE):
                    idlest = self.leases.idlest
                    if idlest is None or not self.expire(idlest, now):
                        break
                expired, self._expired = self._expired, []
                # After a stop no episode opens, and whoever stopped the env closes the rest.
                finished = not self.open or self.stopped is not None
                if finished:
                    self._reaper = None
                deadline = self.leases.next_expiry(now)
            self.hooks.run_elsewhere([record for record in expired if record.report])
            if finished:
                return
            self.clock.wait(signal, deadline)

"""The state machine: open -> closing (the hook runs) -> closed, under one lock.

Every method decides under the lock and acts outside it: hooks, logging and waits never hold it.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Callable

from ..errors import (
    ActionTimeoutError,
    EpisodeClosedError,
    InvalidStepError,
    TooManyEpisodesError,
)
from . import messages
from .clock import Clock, Signal
from .handoff import Gate, Handoff, Refusal
from .hooks import HOOK_WAIT, Hooks
from .ledger import AgentId
from .notices import Notices
from .records import Record, Request, Step
from .reports import TAKEN_AWAY, EpisodeReport, EpisodeStats, OpenEpisode, Outcome
from .workers import Workers

MAX_REMEMBERED_IDS = 10_000
MAX_WAITERS = 10_000
MAX_LEAK_SITES = 100
HOOK_GRACE = 2.0  # How long a caller waits for a hook that another thread is running.
_REAP_AT_ONCE = 100  # So that a mass expiry does not keep live episodes from the lock.

ByAgent = Mapping[AgentId, Any]


class Actions(dict[str, Any]):
    """Actions by episode id. Looking up an episode that closed during the wait says what closed it."""

    closed: Mapping[str, BaseException] = MappingProxyType({})

    def __missing__(self, episode_id: str) -> Any:
        raise self.closed.get(episode_id) or KeyError(episode_id)


class Lifecycle:
    """The episodes of one env. Drivers call it from any thread; one sampler takes and answers steps."""

    def __init__(
        self,
        *,
        max_concurrent: int | None = None,
        on_limit: str = "raise",
        idle_timeout: float | None = None,
        action_timeout: float | None = None,
        hook: Callable[[EpisodeReport], object] = lambda report: None,
        clock: Clock | None = None,
    ) -> None:
        self.max_concurrent = max_concurrent
        self._on_limit = on_limit
        self._idle_timeout = idle_timeout
        self._action_timeout = action_timeout
        self.clock = clock or Clock()
        self.notices = Notices(self.clock)
        self.workers = Workers()

        # Re-entrant only so that ``interrupted`` can tell who holds it.
        self._lock = threading.RLock()
        self._open: OrderedDict[str, Record] = OrderedDict()
        self._idle: OrderedDict[Record, None] = OrderedDict()  # Open, with no blocked call; oldest first.
        self._closed: OrderedDict[str, tuple[Outcome, str, float]] = OrderedDict()
        self._counts = dict.fromkeys(["started", "rejected", *map(str, Outcome)], 0)
        self._lost: Counter[str] = Counter()  # Reaped and evicted episodes, by the line that started them.
        self._waiters: OrderedDict[Signal, None] = OrderedDict()  # Starts that want a slot, in order.
        self._reaper: Signal | None = None
        self._stopped: Refusal | None = None
        self.closed = False

        self._gate: Gate | None = None
        self.handoff = Handoff(self._lock, self.clock)
        self._hooks = Hooks(hook, self._wake_waiters, self._lock, self.clock, self.notices, self.workers)
        self._closing = self._hooks.closing

        self.open_ids: Mapping[str, object] = MappingProxyType(self._open)
        self.closed_ids = self._closed.keys()

    # The driver's side

    def start(self, record: Record, timeout: float | None = None) -> None:
        """Open ``record``, once it has a slot."""
        self._take_slot(record, timeout)
        reaper_needed = self._idle_timeout is not None and self._reaper is None
        if reaper_needed and not self.workers.spawn(self._reap, "reaper"):
            error = RuntimeError("Cannot start the thread that reaps episodes: the system has none left.")
            self._abort([record], error)
            raise error

    def ask(self, observations: Mapping[str, ByAgent], logged: ByAgent | None = None) -> Actions:
        """Queue one step for each episode, all or none, and wait for the actions.

        A step with ``logged`` actions needs no answer, and waits only when the sampler is far behind.
        """
        began = self.clock.now()
        request, actions = Request(), Actions()
        try:
            with self._lock:
                self._queue_steps(request, observations, logged, actions)
            if request.steps:
                self._wait_for_actions(request, began, actions)
        except BaseException as error:
            # Whatever ended the wait, Ctrl-C included: an episode that went on from here would be
            # handed an action that was meant for this observation.
            self._abort([step.episode for step in request.steps], error)
            raise
        finally:
            request.steps.clear()
        return actions

    def credit(
        self,
        episode_id: str,
        rewards: Mapping[AgentId, float],
        infos: ByAgent,
        endings: Mapping[AgentId, bool] | None = None,
    ) -> None:
        with self._lock:
            ledger = self._renew(episode_id).ledger
            kept = ledger.credit(rewards, infos)
            if endings:
                ledger.flag_done(endings)
        if not kept:
            self.notices.once(
                "late reward",
                f"Episode {episode_id!r} logged a reward for an agent that finished in an earlier step, so "
                "it is not trained on. Log an agent's last reward with its done flag, or flag it later.",
            )

    def keep_alive(self, episode_id: str) -> None:
        with self._lock:
            self._renew(episode_id)

    def end(self, episode_id: str, observations: ByAgent, truncated: bool) -> None:
        with self._lock:
            record = self._renew(episode_id)
            self._close(record, Outcome.ENDED, "by end_episode()", None, observations, not truncated)
        self._hooks.run(record)

    def leave(self, record: Record, error: BaseException | None) -> bool:
        """See to it that ``record`` is closed and its hook has returned. True if this call closed it."""
        if self.interrupted():
            self.workers.submit([partial(self._abort, [record], error)])
            return False
        aborted = self._abort([record], error, "because its `with` block was left without end()")
        self._hooks.run_elsewhere([record] if record.report else [])  # If Ctrl-C came between the two.
        if self._hooks.running_here is not record:
            self._hooks.wait(record, HOOK_GRACE)
        return aborted

    # The sampler's side

    def restrict(self, gate: Gate) -> None:
        """Apply a sampler's refusals from now on, and to what the driver has done already."""
        with self._lock:
            for record in self._open.values():
                gate.check_start(record)
            for step in self.handoff.unread:
                gate.check_start(step.episode)
                gate.check_step([step.episode], step.logged is not None)
            self._gate = gate

    def abort(self, records: Sequence[Record] | None, error: BaseException | None, reason: str = "") -> None:
        """Abort these episodes, or all that are open. The hooks run on other threads."""
        with self._lock:
            records = [r for r in (self._open.values() if records is None else records) if not r.report]
            self._close_as_aborted(records, error, reason)
        self._hooks.run_elsewhere(records)

    # The owner's side

    def close(self) -> None:
        """Abort every episode, and answer all blocked and later calls with ``EnvClosedError``."""
        with self._lock:
            self.closed = True
            records = self._stop(messages.env_closed, None, "because the env was closed")
        self._hooks.run_elsewhere(records)

    def driver_stopped(self, cause: BaseException | None) -> None:
        """As ``close``, with ``DriverStoppedError``. ``cause`` is what ``run()`` raised."""
        refusal = messages.driver_stopped(cause)
        with self._lock:
            records = [] if self.closed else self._stop(refusal, cause, "because run() returned")
        self._hooks.run_elsewhere(records)

    def settle(self) -> bool:
        """After a stop: wait for the hooks, then let the sampler hear of it. False if a hook is stuck."""
        # Called from a hook, this must wait for no other: that one may be in here too.
        settled = bool(self._hooks.running_here) or self._hooks.wait(None, HOOK_WAIT)
        with self._lock:
            assert self._stopped is not None
            self.handoff.end(self._stopped)
        return settled

    def join_threads(self) -> None:
        if not self._hooks.running_here:
            self.workers.join(HOOK_WAIT)

    def interrupted(self) -> bool:
        """Whether this thread is in a signal handler or finalizer that broke into what a hook needs."""
        locked: bool = self._lock._is_owned()  # type: ignore[attr-defined]
        return locked or self.workers.needs_this_thread() or self.notices.locked_here()

    def stats(self) -> EpisodeStats:
        with self._lock:
            unread = len(self.handoff.unread)
            return EpisodeStats(open=len(self._open), waiting=len(self._waiters), unread_steps=unread, **self._counts)

    def leaks(self) -> tuple[dict[str, int], OpenEpisode | None]:
        """Episodes that were reaped or evicted, by the line that started them; and the idlest open one."""
        with self._lock:
            idlest = next(iter(self._idle), None)
            return dict(self._lost), idlest.describe(self.clock.now()) if idlest else None

    def open_episodes(self) -> list[OpenEpisode]:
        """Oldest first."""
        with self._lock:
            records = list(self._open.values())
        now = self.clock.now()
        return [record.describe(now) for record in records]

    # Slots

    def _take_slot(self, record: Record, timeout: float | None) -> None:
        with self._lock:
            self._check_start(record)
            if self.max_concurrent is None or self._free_slots() > len(self._waiters):
                self._admit(record)
                return
            if self._on_limit == "raise":
                # A slot that only waits for its hook is as good as free. Refusing it would fail a driver
                # that starts again straight after being reaped.
                if self._free_slots() + len(self._closing) <= len(self._waiters):
                    raise self._reject()
                timeout = HOOK_GRACE if timeout is None else timeout
            # A hook that waited could be waiting for its own slot.
            if self._hooks.running_here or len(self._waiters) >= MAX_WAITERS:
                raise self._reject()
            deadline = None if timeout is None else self.clock.now() + timeout
            turn = Signal()
            self._waiters[turn] = None
        try:
            self._wait_for_slot(record, turn, deadline)
        finally:
            with self._lock:
                if turn in self._waiters:
                    del self._waiters[turn]
                    self._wake_waiters()

    def _check_start(self, record: Record) -> None:
        if self._stopped:
            raise self._stopped()
        if record.episode_id in self._open:
            raise InvalidStepError(
                f"Episode {record.episode_id!r} is already started, at "
                f"{self._open[record.episode_id].started_at}. Pass another id, or None for a fresh one."
            )
        if record.episode_id in self._closed:
            raise self._closed_error(record.episode_id)
        if self._gate:
            self._gate.check_start(record)

    def _free_slots(self) -> int:
        return (self.max_concurrent or 0) - len(self._open) - len(self._closing)

    def _admit(self, record: Record) -> None:
        record.began = record.touched = self.clock.now()
        self._open[record.episode_id] = record
        self._idle[record] = None
        self._counts["started"] += 1

    def _wait_for_slot(self, record: Record, turn: Signal, deadline: float | None) -> None:
        while True:
            with self._lock:
                self._check_start(record)
                # The slot is looked at before the deadline, so one that frees at the deadline is taken.
                if turn in islice(self._waiters, self._free_slots()):
                    self._admit(record)
                    del self._waiters[turn]
                    self._wake_waiters()
                    return
                victim = self._evict(record) if self._on_limit == "evict" else None
                if victim is None and deadline is not None and self.clock.now() >= deadline:
                    del self._waiters[turn]
                    self._wake_waiters()
                    raise self._reject()
            if victim is None:
                self.clock.wait(turn, deadline)
                continue
            self._hooks.run_elsewhere([victim])
            if deadline is not None:  # An episode was closed for this start; give its hook time.
                deadline = max(deadline, self.clock.now() + HOOK_GRACE)

    def _evict(self, newcomer: Record) -> Record | None:
        if not self._open or self._free_slots() + len(self._closing) >= len(self._waiters):
            return None
        victim = next(iter(self._idle or self._open.values()))
        self._close(victim, Outcome.EVICTED, f"to make room for episode {newcomer.episode_id!r}")
        return victim

    def _wake_waiters(self) -> None:
        # With no slot free, the first waiter may still have something new to evict.
        for turn in islice(self._waiters, max(self._free_slots(), 1)):
            turn.put(None)

    def _reject(self) -> TooManyEpisodesError:
        self._counts["rejected"] += 1
        holders = list(islice(chain(self._open.values(), self._closing), 10))
        held = len(self._open) + len(self._closing)
        return TooManyEpisodesError(
            messages.limit_reached(self.max_concurrent or 0, holders, held, len(self._waiters), self.clock.now())
        )

    # Leases

    def _renew(self, episode_id: str) -> Record:
        if self._stopped:
            raise self._stopped()
        try:
            record = self._open[episode_id]
        except (KeyError, TypeError):
            raise self._closed_error(episode_id) from None
        if record.pending is None:
            record.touched = self.clock.now()
            self._idle.move_to_end(record)
        return record

    def _reap(self) -> None:
        signal, idle_timeout = Signal(), self._idle_timeout
        with self._lock:
            if self._reaper or idle_timeout is None:
                return  # Two starts came at once.
            self._reaper = signal
        # A lease that begins during the sleep ends after it, so no call ever needs to wake this thread.
        while True:
            expired: list[Record] = []
            with self._lock:
                if not self._open:
                    self._reaper = None
                    return
                now = self.clock.now()
                while True:
                    oldest = next(iter(self._idle), None)
                    deadline = (oldest.touched if oldest else now) + idle_timeout
                    if oldest is None or deadline > now or len(expired) == _REAP_AT_ONCE:
                        break
                    self._close(oldest, Outcome.REAPED, f"after idle_timeout={idle_timeout:g} s with no call")
                    expired.append(oldest)
            self._hooks.run_elsewhere(expired)
            self.clock.wait(signal, deadline)

    # Steps

    def _queue_steps(
        self, request: Request, observations: Mapping[str, ByAgent], logged: ByAgent | None, actions: Actions
    ) -> None:
        records = []
        for episode_id, by_agent in observations.items():
            record = self._renew(episode_id)
            if record.pending:
                raise InvalidStepError(
                    f"Episode {episode_id!r} is already waiting for an action in another thread. An episode "
                    "takes one step at a time; give each thread its own."
                )
            record.ledger.check(by_agent, logged)
            records.append(record)
        if self._gate:
            self._gate.check_step(records, logged is not None)
        blocks = logged is None or self.handoff.full
        for record, by_agent in zip(records, observations.values()):
            actions[record.episode_id] = {}
            turns = record.ledger.observe(by_agent)
            if not turns:
                continue
            step = Step(record, turns, logged)
            record.steps += 1
            if blocks:
                request.steps.append(step)
                request.unanswered += 1
                step.request, record.pending = request, step
                del self._idle[record]
            self.handoff.put(step)

    def _wait_for_actions(self, request: Request, began: float, actions: Actions) -> None:
        deadline = None if self._action_timeout is None else began + self._action_timeout
        while True:
            self.clock.wait(request.signal, deadline)
            with self._lock:
                now = self.clock.now()
                if not request.unanswered:
                    self.handoff.resumed(request)
                    self._collect(request, now, actions)
                    if request.steps[0].logged is None:
                        self.handoff.record_latency(now - began)
                    return
            if deadline is not None and now >= deadline:
                raise ActionTimeoutError(
                    f"No action came within action_timeout={self._action_timeout:g} s, so the episode was "
                    "aborted. The learner may be updating, or nothing may be sampling. Raise action_timeout, "
                    "or use realtime=True with ExternalEnvRunner."
                )

    def _collect(self, request: Request, now: float, actions: Actions) -> None:
        for step in request.steps:
            record = step.episode
            if record.report is None:
                actions[record.episode_id] = step.actions
                record.pending, record.touched = None, now
                self._idle[record] = None
                continue
            # Even if its action came first: the hook may have stopped the motor since.
            if self._stopped:
                raise self._stopped()
            error = EpisodeClosedError(
                messages.already_closed(record.episode_id, record.report.outcome, record.reason, now - record.touched)
            )
            error.__cause__ = record.report.error
            del actions[record.episode_id]
            if not actions:
                raise error
            if not actions.closed:
                actions.closed = {}
            actions.closed[record.episode_id] = error  # type: ignore[index]

    # Closing

    def _close(
        self,
        record: Record,
        outcome: Outcome,
        reason: str,
        error: BaseException | None = None,
        observations: ByAgent = MappingProxyType({}),
        terminated: bool = False,
    ) -> None:
        unanswered: ByAgent = {}
        pending, record.pending = record.pending, None
        if pending:
            if self.handoff.withdraw(pending):
                record.ledger.retract(pending.turns)
            else:
                unanswered = pending.turns
        turns = record.ledger.finish(
            observations, terminated=terminated, abandoned=outcome is not Outcome.ENDED, unanswered=unanswered
        )
        if turns:
            step = Step(record, turns)
            step.last = True
            self.handoff.put(step)

        now = record.touched = self.clock.now()
        record.steps -= pending is not None
        record.reason = reason
        episode_id, earned, counter = record.episode_id, record.ledger.total_reward, outcome.value
        report = EpisodeReport(episode_id, outcome, record.steps, earned, now - record.began, error, record.started_at)
        # No call from here to the count, so that Ctrl-C cannot come between these lines.
        record.report = report
        self._closing[record] = None
        del self._open[episode_id]
        if record in self._idle:
            del self._idle[record]
        self._counts[counter] += 1
        if outcome in TAKEN_AWAY and (record.started_at in self._lost or len(self._lost) < MAX_LEAK_SITES):
            self._lost[record.started_at] += 1
        self._closed[record.episode_id] = (outcome, reason, now)
        if len(self._closed) > MAX_REMEMBERED_IDS:
            self._closed.popitem(last=False)

    def _stop(self, refusal: Refusal, error: BaseException | None, reason: str) -> list[Record]:
        self._stopped = refusal
        self._close_as_aborted(list(self._open.values()), error, reason)
        for signal in chain(self._waiters, [self._reaper] if self._reaper else []):
            signal.put(None)
        # Ctrl-C can land between a close and its hook, so every closing episode is offered again.
        return list(self._closing)

    def _close_as_aborted(self, records: Sequence[Record], error: BaseException | None, reason: str) -> None:
        if error is not None and records:
            reason = f"by {messages.brief(error)}"
        for record in records:
            self._close(record, Outcome.ABORTED, reason, error)

    def _abort(self, records: Sequence[Record], error: BaseException | None, reason: str = "") -> bool:
        """Abort those of the caller's own episodes that are open, and run the first hook in its thread."""
        with self._lock:
            records = [record for record in records if self._open.get(record.episode_id) is record]
            self._close_as_aborted(records, error, reason)
        if records:
            self._hooks.run_elsewhere(records[1:])
            self._hooks.run(records[0])
        return bool(records)

    def _closed_error(self, episode_id: str) -> EpisodeClosedError:
        try:
            outcome, reason, when = self._closed[episode_id]
        except (KeyError, TypeError):
            return EpisodeClosedError(messages.not_found(episode_id, MAX_REMEMBERED_IDS))
        return EpisodeClosedError(messages.already_closed(episode_id, outcome, reason, self.clock.now() - when))

"""The operation that queues a step for each of some episodes, all or none, and gets their actions."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Callable

import numpy as np

from ..errors import ActionTimeoutError, EpisodeClosedError, InvalidStepError
from . import messages
from .capabilities import Feature
from .lifecycle import Lifecycle
from .records import ByAgent, Chooser, Record, Step
from .step_queue import Decider
from .waiting import Waker, here, wait

MAX_LATE_RUN = 10_000  # Each leaves a step for the sampler to read.
_CONCURRENT = Feature.CONCURRENT_EPISODES  # An enum is slow to give its members.

# A third of the cost of the class's own constructor, which is written in Python.
_step: Callable[[tuple[Any, ...]], Step] = partial(tuple.__new__, Step)


class Actions(dict[str, Any]):
    """Actions by episode id. Looking up an episode that closed during the wait says what closed it."""

    closed: Mapping[str, BaseException] = MappingProxyType({})

    def __missing__(self, episode_id: str) -> Any:
        raise self.closed.get(episode_id) or KeyError(episode_id)


class Ask:
    """Build it, perhaps add ``within`` or ``given``, and then wait for it."""

    # Most calls leave these as they are.
    deadline: float | None = None
    _timeout: float | None = None
    _fallback: ByAgent | None = None
    _actions: ByAgent | None = None
    _decisions: ByAgent | None = None
    _chooser: Chooser | None = None
    _in_step = False

    def __init__(self, lifecycle: Lifecycle, observations: Mapping[str, ByAgent]) -> None:
        self._lifecycle = lifecycle
        self._observations = observations
        self._on_loop = here.loop is not None
        self._answers: dict[Record, ByAgent] = {}
        self.records: list[Record] = []  # Those for which it waits.
        self.unanswered = 0
        self.result = Actions()
        self._began = lifecycle.clock.now()
        if lifecycle.action_timeout is not None:
            self.deadline = self._began + lifecycle.action_timeout

    def within(self, timeout: float, fallback: ByAgent | None = None) -> Ask:
        """After so many seconds, the result is ``fallback``; with none, the episode is aborted."""
        self._timeout, self._fallback = timeout, fallback
        if self.deadline is None or self._began + timeout < self.deadline:
            self.deadline = self._began + timeout
        return self

    def given(
        self, actions: ByAgent, chooser: Chooser = "driver", decisions: ByAgent | None = None, in_step: bool = False
    ) -> Ask:
        """For one episode. It waits only if the sampler is far behind, or with ``in_step`` until it is read."""
        self._actions, self._chooser, self._decisions, self._in_step = actions, chooser, decisions, in_step
        return self

    @property
    def has_fallback(self) -> bool:
        return self._fallback is not None

    def wait(self) -> Actions:
        wait(self, self._lifecycle.clock)
        return self.result

    def submit(self, waker: Waker) -> bool:
        lifecycle, step_queue = self._lifecycle, self._lifecycle.step_queue
        self._waker = waker
        with lifecycle.lock:
            steps = self._make_steps()
            decider = step_queue.decider
            if decider is None or not steps or not self._may_decide_here(steps):
                return self._queue(steps, self._actions is None or self._in_step or step_queue.full)
            self._hold(steps)
        return self._decide_here(decider, steps)

    def poll(self) -> bool:
        lifecycle = self._lifecycle
        with lifecycle.lock:
            now = lifecycle.clock.now()
            # The answer is looked at before the deadline, and under the lock: it is used or replaced, never both.
            if not self.unanswered:
                lifecycle.step_queue.resumed(self)
            elif self.deadline is None or now < self.deadline:
                return False
            else:
                self._fall_back(now)
            self._collect(now)
        return True

    def cancel(self, error: BaseException) -> None:
        with self._lifecycle.lock:
            self._lifecycle.step_queue.resumed(self)
        # An episode that went on from here would be handed an action that was meant for this observation.
        self._lifecycle.abort_own(self.records, error)

    def deliver(self, record: Record, actions: ByAgent) -> bool:
        """Under the lock: stop waiting for ``record``. True if that wakes the caller."""
        if record not in self._answers:
            self._answers[record] = actions
            self.unanswered -= 1
        if not self.unanswered:  # Each time, since Ctrl-C may have cut the last wake-up short.
            # A loop can freeze or stop while its task waits, so from here on the task counts as idle.
            for own in self.records if self._on_loop else ():
                if own.report is None:
                    self._lifecycle.leases.renew(own, self._lifecycle.clock.now())
            self._waker()
        return not self.unanswered

    def _make_steps(self) -> list[Step]:
        lifecycle, records, actions, fallback = self._lifecycle, [], self._actions, self._fallback
        unusual = actions is not None or fallback is not None
        for episode_id, by_agent in self._observations.items():
            record = lifecycle.renew(episode_id)
            if record.pending:
                raise InvalidStepError(
                    f"Episode {episode_id!r} is already waiting for an action in another thread or task. An episode "
                    "takes one step at a time; give each its own."
                )
            if unusual or record.ledger.finished:
                record.ledger.check(by_agent, actions, fallback)
            records.append(record)
        if unusual or _CONCURRENT in lifecycle.capabilities.lacks:
            lifecycle.capabilities.check_step(records, actions is not None, fallback is not None)
        steps, result, chooser, decisions = [], self.result, self._chooser, self._decisions
        for record, by_agent in zip(records, self._observations.values()):
            result[record.episode_id] = {}
            turns = record.ledger.observe(by_agent)
            if turns:
                applied, late = record.applied, record.late_run > 0
                steps.append(_step((record, turns, record.steps, False, actions, chooser, decisions, applied, late)))
                record.steps += 1
                record.given = record.applied = None
        return steps

    def _hold(self, steps: list[Step]) -> None:
        records, idle = self.records, self._lifecycle.leases.idle
        for step in steps:
            record = step.episode
            records.append(record)
            self.unanswered += 1
            record.pending, record.request = step, self
            idle.pop(record, None)
        if self._fallback is None:
            return
        bound = self._lifecycle.action_timeout
        if bound is not None and self.deadline is not None and steps:
            end_of_run = self._late_since(steps[0].episode) + bound
            if end_of_run > self._began:  # After a pause of the driver's, the policy gets one more chance.
                self.deadline = min(self.deadline, end_of_run)

    def _queue(self, steps: list[Step], blocks: bool) -> bool:
        if blocks:
            self._hold(steps)
        for step in steps:
            self._lifecycle.step_queue.put(step)
            if not blocks:
                step.episode.given, step.episode.late_run = step.actions, 0
        return not self.records

    def _may_decide_here(self, steps: list[Step]) -> bool:
        # A task must not hold up its loop. And recurrent state must see an episode's steps in order.
        if self._on_loop or self._decisions is not None or self._lifecycle.step_queue.full:
            return False
        for step in steps:  # noqa: SIM110 (on the path of every action)
            if step.episode.answered != step.number:
                return False
        return True

    def _decide_here(self, decider: Decider, steps: list[Step]) -> bool:
        lifecycle, step_queue = self._lifecycle, self._lifecycle.step_queue
        choices = decider(steps, self._timeout)
        with lifecycle.lock:
            now = lifecycle.clock.now()
            in_time = self.deadline is None or now < self.deadline
            own, chooser, decided = self._actions, self._chooser or "policy", []
            for step, (actions, decisions) in zip(steps, choices or ()):
                record, turns, number, _, _, _, _, applied, late = step
                if record.pending is step:  # Or else it closed meanwhile.
                    step = _step((record, turns, number, False, own or actions, chooser, decisions, applied, late))
                    record.pending = step
                    decided.append(step)
                    if in_time or own is not None:
                        self._answers[record] = own or actions
                        self.unanswered -= 1
            step_queue.put_decided(decided)
            for step in steps if choices is None else ():
                if step.episode.pending is step:
                    if own is not None:
                        self.deliver(step.episode, own)
                    step_queue.put(step)
            if not self.unanswered:
                self._collect(now)
                return True
        return self.poll()

    def _late_since(self, record: Record) -> float:
        """When the present run of fallbacks began. It spans episodes while the sampler reads nothing."""
        since, neglected = (
            record.late_since if record.late_run else self._began,
            self._lifecycle.step_queue.neglected_since,
        )
        return since if neglected is None else min(since, neglected)

    def _fall_back(self, now: float) -> None:
        lifecycle, record = self._lifecycle, self.records[0]
        since, bound = self._late_since(record), lifecycle.action_timeout
        if bound is not None and now >= since + bound:
            raise messages.no_action(f"action_timeout={bound:g} s", "Raise action_timeout")
        if self._fallback is None:
            raise messages.no_action(f"timeout={self._timeout:g} s", "Raise the timeout, pass a fallback")
        if record.late_run >= MAX_LATE_RUN or lifecycle.step_queue.heavy:
            raise ActionTimeoutError(
                f"No action came in {record.late_run + 1:,} steps, and no more of them can be kept for the sampler, "
                "so the episode was aborted. See that something samples, or use realtime=True."
            )
        step = record.pending
        assert step is not None
        acting = [agent_id for agent_id, turn in step.turns.items() if not turn.done]
        self._answers[record] = {agent_id: self._fallback[agent_id] for agent_id in acting}
        lifecycle.mark_late(record, self._answers[record])
        record.late_since = since
        if lifecycle.step_queue.unread and lifecycle.step_queue.neglected_since is None:
            lifecycle.step_queue.neglected_since = self._began
        lifecycle.step_queue.leave_behind(step)

    def _collect(self, now: float) -> None:
        lifecycle, result = self._lifecycle, self.result
        for record in self.records:
            if self._on_loop:
                lifecycle.expire(record, now)
            if record.report is None:
                given = record.given = self._answers[record]
                if record.applied is None:
                    record.late_run = 0
                # The driver may clamp its action in place.
                copies = result[record.episode_id]
                for agent_id, action in given.items():
                    copies[agent_id] = action if isinstance(action, np.generic) else _copy(action)
                record.pending = record.request = None
                lifecycle.leases.renew(record, now)
                continue
            # Even if its action came first: the hook may have stopped the motor since.
            if lifecycle.stopped:
                raise lifecycle.stopped()
            error: BaseException = EpisodeClosedError(
                messages.already_closed(record.episode_id, record.report.outcome, record.reason, now - record.touched)
            )
            error.__cause__ = record.report.error
            if record.raises and record.report.error:
                error = copy.copy(record.report.error)
            del result[record.episode_id]
            if not result:
                raise error
            if not result.closed:
                result.closed = {}
            result.closed[record.episode_id] = error  # type: ignore[index]
        if self._actions is None:
            lifecycle.step_queue.record_latency(now - self._began)


def _copy(action: Any) -> Any:
    return action.copy() if type(action) is np.ndarray else copy.deepcopy(action)

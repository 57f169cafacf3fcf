"""The operation behind ``get_action``, ``get_actions`` and ``log_action``: queue a step, and wait for its action.

The action comes by one of three routes. The sampler takes the step and calls ``deliver``; or a snapshot of the policy
decides in the caller's own thread (``_decide_inline``); or the deadline passes first (``_fall_back``).
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..errors import ActionTimeoutError
from . import messages
from .episode_state import Abort, ByAgent, Chooser, EpisodeState, Step
from .history import closed_error
from .lifecycle import Lifecycle
from .listeners import ChosenBy
from .step_queue import InlineDecider
from .waiting import Waker, awaiting_task, wait

MAX_FALLBACKS_IN_A_ROW = 10_000  # Each leaves a step in memory for the sampler to read.


class Actions(dict[str, Any]):
    """Actions by episode id. Looking up an episode that closed during the wait says what closed it."""

    closed: Mapping[str, BaseException] = MappingProxyType({})

    def __missing__(self, episode_id: str) -> Any:
        raise self.closed.get(episode_id) or KeyError(episode_id)


class ChosenActions(NamedTuple):
    """Actions that come with the observation: the driver's own, or those of a snapshot that ran elsewhere.

    Attributes:
        decisions: What that snapshot computed.
        wait_until_read: Return only when the sampler has read the step. Otherwise, wait only if the queue is full.
        latency: How long the driver waited for them.
        times_out: Whether ``action_timeout`` bounds that wait.
    """

    actions: ByAgent
    chooser: Chooser = "driver"
    decisions: ByAgent | None = None
    wait_until_read: bool = False
    latency: float | None = None
    times_out: bool = True


class ActionRequest:
    """One step for each of some episodes, all or none.

    Args:
        observations: By episode id. With ``fallback`` or ``chosen``, there is one episode.
        timeout: After so many seconds the result is ``fallback``. With none, the episode is aborted.
    """

    def __init__(
        self,
        lifecycle: Lifecycle,
        observations: Mapping[str, ByAgent],
        *,
        timeout: float | None = None,
        fallback: ByAgent | None = None,
        chosen: ChosenActions | None = None,
    ) -> None:
        self._lifecycle = lifecycle
        self._observations = observations
        self._timeout = timeout
        self._action_timeout = lifecycle.action_timeout  # The env's may change while this call waits.
        if chosen is not None and not chosen.times_out:
            self._action_timeout = None
        self._fallback = fallback
        self._chosen = chosen
        self._in_task = awaiting_task.loop is not None
        self._began = lifecycle.clock.now()
        self._answers: dict[EpisodeState, tuple[ByAgent, int | None]] = {}  # Each with the version of the weights.
        self._result = Actions()
        self.episodes: list[EpisodeState] = []  # The episodes for which it waits.

        self.deadline: float | None = None
        if self._action_timeout is not None:
            self._wait_at_most_until(self._began + self._action_timeout)
        if timeout is not None:
            self._wait_at_most_until(self._began + timeout)

    @property
    def has_fallback(self) -> bool:
        return self._fallback is not None

    def wait(self) -> Actions:
        wait(self, self._lifecycle.clock)
        return self._result

    # The operation

    def submit(self, waker: Waker) -> bool:
        lifecycle = self._lifecycle
        self._waker = waker
        with lifecycle.lock:
            steps = self._make_steps()
            decider = lifecycle.step_queue.decider
            if decider is not None and steps and self._may_decide_inline(steps):
                self._begin_waiting(steps)
            else:
                decider = None
                self._queue(steps)
        if decider is not None:
            return self._decide_inline(decider, steps)
        if self._in_task and self.deadline is not None:
            lifecycle.reaper.ensure_running()
        return not self.episodes

    def poll(self) -> bool:
        lifecycle = self._lifecycle
        with lifecycle.lock:
            now = lifecycle.clock.now()
            # The answer is looked at before the deadline, and under the lock: it is used or replaced, never both.
            if len(self._answers) == len(self.episodes):
                lifecycle.step_queue.caller_woke(self)
                self._collect_answers(now)
            elif self.deadline is None or now < self.deadline:
                return False
            else:
                self._fall_back(now)
        return True

    def cancel(self, error: BaseException) -> None:
        with self._lifecycle.lock:
            self._lifecycle.step_queue.caller_woke(self)
        # An episode that went on from here would be handed an action that was meant for this observation.
        self._lifecycle.abort_and_wait(self.episodes, Abort(error))

    def deliver(self, episode: EpisodeState, actions: ByAgent, weights_version: int | None = None) -> bool:
        """Stop waiting for ``episode``. True if it was the last, so that the caller wakes. Called under the lock."""
        lifecycle = self._lifecycle
        self._answers.setdefault(episode, (actions, weights_version))
        if len(self._answers) < len(self.episodes):
            return False
        # A repeated delivery gets here too, on purpose: Ctrl-C may have cut the first one's wake-up short.
        if self._in_task:
            # The task's loop may be blocked, and never resume it. So its episodes count as idle from now on.
            for own in self.episodes:
                lifecycle.reaper.unwatch_task(own)
                if own.ending is None:
                    lifecycle.leases.renew(own, lifecycle.clock.now())
        self._waker()
        return True

    # Making the steps. All under the lock.

    def _make_steps(self) -> list[Step]:
        lifecycle, chosen = self._lifecycle, self._chosen
        steps = []
        for episode in self._checked_episodes():
            observations = self._observations[episode.episode_id]
            self._result[episode.episode_id] = {}
            for listener in lifecycle.listeners:
                listener.observed(episode, observations, self._began)
            turns = episode.turn_buffer.observe(observations)
            if not turns:  # Each agent that was observed is done, so nobody acts.
                continue
            previous = episode.last_action
            if previous.applied is None:  # The usual case. With keywords, a Step takes twice as long to make.
                step = Step(episode, turns, episode.progress.made)
            else:
                step = Step(episode, turns, episode.progress.made, applied=previous.applied, late=previous.late)
            if chosen is not None:
                step = step.with_actions(chosen.actions, chosen.chooser, chosen.decisions)
            steps.append(step)
            episode.progress.step_made()
            previous.reported()
        return steps

    def _checked_episodes(self) -> list[EpisodeState]:
        """All is checked before anything changes, so that a call that is refused has no effect."""
        lifecycle = self._lifecycle
        logged = None if self._chosen is None else self._chosen.actions
        episodes = []
        for episode_id, observations in self._observations.items():
            episode = lifecycle.renew(episode_id)
            if episode.progress.pending:
                raise messages.already_waiting(episode_id)
            episode.turn_buffer.check(observations, logged, self._fallback)
            episodes.append(episode)
        lifecycle.capabilities.check_step(episodes, logged is not None, self._fallback is not None)
        return episodes

    def _queue(self, steps: list[Step]) -> None:
        queue, chosen = self._lifecycle.step_queue, self._chosen
        must_wait = chosen is None or chosen.wait_until_read or queue.full
        if must_wait:
            self._begin_waiting(steps)
        for step in steps:
            queue.put(step)
            if chosen is not None and not must_wait:
                self._note_action(step.episode, chosen.actions, _weights_version(chosen.decisions), self._began)
        if chosen is not None and chosen.wait_until_read:
            queue.wake_sampler()  # Or it would sleep until a whole batch of decided steps had come.

    def _begin_waiting(self, steps: list[Step]) -> None:
        lifecycle = self._lifecycle
        for step in steps:
            episode = step.episode
            self.episodes.append(episode)
            episode.progress.begin_waiting(step, self)
            lifecycle.leases.suspend(episode)
        if steps and self._fallback is not None:
            self._wake_when_fallbacks_must_end()
        if steps and self._in_task:
            self._have_reaper_enforce_timeout()

    def _wake_when_fallbacks_must_end(self) -> None:
        """A run of fallbacks may reach ``action_timeout`` before this call's own timeout has passed.

        If that moment passed between two calls, this call still waits its whole timeout, to give the policy a chance.
        """
        expires_at = self._action_timeout_expires(self.episodes[0])
        if expires_at is not None and expires_at > self._began:
            self._wait_at_most_until(expires_at)

    def _have_reaper_enforce_timeout(self) -> None:
        """A task whose loop is frozen never polls, so the reaper's thread must abort its episodes."""
        abort_at = self.deadline if self._fallback is None else self._action_timeout_expires(self.episodes[0])
        if abort_at is not None and self.deadline is not None:
            for episode in self.episodes:
                self._lifecycle.reaper.watch_task(episode, max(abort_at, self.deadline), self._timeout_error)

    def _wait_at_most_until(self, deadline: float) -> None:
        if self.deadline is None or deadline < self.deadline:
            self.deadline = deadline

    # Deciding in the caller's thread

    def _may_decide_inline(self, steps: list[Step]) -> bool:
        if self._in_task or self._lifecycle.step_queue.full:  # A forward pass would hold up the task's whole loop.
            return False
        if self._chosen is not None and self._chosen.decisions is not None:  # A snapshot has decided it.
            return False
        for step in steps:
            earlier_step_is_unanswered = step.episode.progress.answered < step.number
            if earlier_step_is_unanswered:  # A recurrent policy would see the two out of order.
                return False
        return True

    def _decide_inline(self, decider: InlineDecider, steps: list[Step]) -> bool:
        lifecycle = self._lifecycle
        choices = decider(steps, self._timeout)  # Without the lock, so any of the episodes may close meanwhile.
        with lifecycle.lock:
            now = lifecycle.clock.now()
            if choices is None:
                self._leave_to_sampler(steps)
            else:
                self._queue_decided(steps, choices, now)
            if len(self._answers) == len(self.episodes):
                self._collect_answers(now)
                return True
            # Still under the lock: if the sampler read a late decision first, that would deliver it after all.
            return self.poll()

    def _leave_to_sampler(self, steps: list[Step]) -> None:
        for step in steps:
            if step.episode.ending is None:
                if step.actions is not None:  # A logged action does not wait for the sampler.
                    self.deliver(step.episode, step.actions)
                self._lifecycle.step_queue.put(step)

    def _queue_decided(self, steps: list[Step], choices: Sequence[tuple[ByAgent, ByAgent]], now: float) -> None:
        """A late decision is queued like any other, but is no answer. So ``poll`` falls back, or raises."""
        in_time = self.deadline is None or now < self.deadline
        decided = []
        for step, (actions, decisions) in zip(steps, choices):
            episode = step.episode
            if episode.ending is not None:
                continue
            if step.actions is not None:  # The policy only had to see it. The driver's own action stands.
                self._answers[episode] = (step.actions, None)
                step = step.with_actions(step.actions, "driver", decisions)
            else:
                step = step.with_actions(actions, "policy", decisions)
                if in_time:
                    self._answers[episode] = (actions, _weights_version(decisions))
            episode.progress.begin_waiting(step, self)  # Again, since the step that is queued is a new object.
            decided.append(step)
        self._lifecycle.step_queue.put_decided(decided)

    # When the deadline passes. All under the lock.

    def _fall_back(self, now: float) -> None:
        """Give the driver its fallback, or raise, upon which ``cancel`` aborts the episodes."""
        lifecycle, queue, episode = self._lifecycle, self._lifecycle.step_queue, self.episodes[0]
        expires_at = self._action_timeout_expires(episode)
        if self._fallback is None or (expires_at is not None and now >= expires_at):
            raise self._timeout_error()
        if episode.last_action.fallbacks_in_a_row >= MAX_FALLBACKS_IN_A_ROW or queue.full_of_bytes:
            raise messages.too_many_fallbacks(episode.last_action.fallbacks_in_a_row + 1)
        step = episode.progress.pending
        assert step is not None
        fallback = {agent_id: self._fallback[agent_id] for agent_id, turn in step.turns.items() if not turn.done}
        lifecycle.note_fallback(episode, fallback, self._fallbacks_since(episode))
        queue.caller_fell_back(step, self._began)
        lifecycle.reaper.unwatch_task(episode)
        self._tell_listeners(episode, fallback, "fallback", None, now)
        self._hand_over(episode, fallback, now)
        queue.note_latency(now - self._began)

    def _fallbacks_since(self, episode: EpisodeState) -> float:
        """When the run of fallbacks began; with none, this call. A run spans episodes while the policy is silent."""
        last_action, silent_since = episode.last_action, self._lifecycle.step_queue.policy_silent_since
        since = last_action.fallbacks_since if last_action.fallbacks_in_a_row else self._began
        return since if silent_since is None else min(since, silent_since)

    def _action_timeout_expires(self, episode: EpisodeState) -> float | None:
        """It counts from the start of a run of fallbacks. Otherwise a dead policy would leave the motor running."""
        return None if self._action_timeout is None else self._fallbacks_since(episode) + self._action_timeout

    def _timeout_error(self) -> ActionTimeoutError:
        expires_at = self._action_timeout_expires(self.episodes[0])
        if expires_at is not None and self._lifecycle.clock.now() >= expires_at:
            return messages.no_action(f"action_timeout={self._action_timeout:g} s", "Raise action_timeout")
        return messages.no_action(f"timeout={self._timeout:g} s", "Raise the timeout, pass a fallback")

    # Giving the driver its result. All under the lock.

    def _collect_answers(self, now: float) -> None:
        lifecycle = self._lifecycle
        for episode in self.episodes:
            if self._in_task:
                lifecycle.reaper.reap_if_expired(episode, now)
            if episode.ending is None:
                actions, weights_version = self._answers[episode]
                self._note_action(episode, actions, weights_version, now)
                self._hand_over(episode, actions, now)
            else:  # Even if its action came first: the hook may have stopped the motor since.
                self._leave_out(episode, now)
        if self._chosen is None:
            lifecycle.step_queue.note_latency(now - self._began)

    def _note_action(self, episode: EpisodeState, actions: ByAgent, weights_version: int | None, now: float) -> None:
        chosen = self._chosen
        if chosen is not None:
            weights_version = _weights_version(chosen.decisions)
            if chosen.latency is not None:
                self._lifecycle.step_queue.note_latency(chosen.latency)
        episode.last_action.chosen(actions, weights_version)
        if self._lifecycle.listeners:
            self._tell_listeners(episode, actions, "policy" if chosen is None else chosen.chooser, weights_version, now)

    def _tell_listeners(
        self, episode: EpisodeState, actions: ByAgent, chosen_by: ChosenBy, weights_version: int | None, now: float
    ) -> None:
        latency = now - self._began if self._chosen is None else self._chosen.latency or 0.0
        for listener in self._lifecycle.listeners:
            listener.acted(episode, actions, chosen_by, latency, weights_version, now)

    def _hand_over(self, episode: EpisodeState, actions: ByAgent, now: float) -> None:
        # The driver gets copies. It may clamp its action in place, which must not change the one that is trained on.
        copies = self._result[episode.episode_id]
        for agent_id, action in actions.items():
            copies[agent_id] = _copy(action)
        episode.progress.end_waiting()
        self._lifecycle.leases.renew(episode, now)

    def _leave_out(self, episode: EpisodeState, now: float) -> None:
        """The episode closed during the wait. Raises, unless the call has other episodes left."""
        ending, result = episode.ending, self._result
        assert ending is not None
        self._lifecycle.raise_if_stopped()
        cause = ending.report.error
        error = copy.copy(cause) if ending.raised and cause is not None else closed_error(ending, now)
        del result[episode.episode_id]
        if not result:
            raise error
        if not result.closed:
            result.closed = {}
        result.closed[episode.episode_id] = error  # type: ignore[index]


def _weights_version(decisions: ByAgent | None) -> int | None:
    for decision in (decisions or {}).values():
        return getattr(decision, "version", None)  # All agents of one step have the same.
    return None


def _copy(action: Any) -> Any:
    if isinstance(action, np.generic):  # A NumPy scalar cannot be changed.
        return action
    return action.copy() if type(action) is np.ndarray else copy.deepcopy(action)

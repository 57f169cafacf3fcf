"""The one way in for a sampler, which is whatever answers an env's steps: take, answer, abort."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Callable

from .core import messages
from .core.capabilities import Capabilities, Feature
from .core.hooks import HOOK_GRACE
from .core.lifecycle import Lifecycle
from .core.listeners import Listener
from .core.pauses import OWN
from .core.records import Abort, ByAgent, Record, Step
from .core.reports import EpisodeStats, OpenEpisode, Outcome
from .core.step_queue import InlineDecider
from .core.waiting import Operation, Waker, wait
from .errors import DriverStoppedError, EnvClosedError, InvalidStepError
from .process.supervisor import Supervisor
from .values.schema import Schema

STOPS = (DriverStoppedError, EnvClosedError)  # What ``take`` raises once no more steps will come.
OWN_PAUSE = OWN

# For a client that has no env yet, and must answer as an env would.
env_closed = messages.env_closed
episode_not_found = messages.not_found
forked = messages.forked
brief = messages.brief


class Port:
    """No driver is left waiting: a step that was taken is answered, or its episode is aborted.

    That happens at once inside ``serving``, and otherwise at the next ``take``.
    """

    hook_grace = HOOK_GRACE  # How much longer than its timeout a start may wait for a hook.

    def __init__(self, lifecycle: Lifecycle, supervisor: Supervisor, schema: Schema, realtime: bool) -> None:
        self._lifecycle = lifecycle
        self._step_queue = lifecycle.step_queue
        self._supervisor = supervisor
        self._own_action_timeout = lifecycle.action_timeout
        self._subscribers: list[Callable[[Any, bool], object]] = []
        self._published: tuple[Any, bool] = (None, False)
        self.env = supervisor.env
        self.last_schema = schema  # What ``schema`` last returned: the one that checked the queued steps.
        self.realtime = realtime
        self.stopped = supervisor.stopped  # An event that is set once the env is being closed.
        self.clock = lifecycle.clock
        self.notices = lifecycle.notices
        self.rig: str | None = None
        self.paused_rigs: Callable[[], list[str]] = list  # A server sets this, for a sampler that says why it waits.
        self.sampler: Any = None  # The Gymnasium face keeps its state here, since it may add no attribute to the env.

    @property
    def schema(self) -> Schema:
        """The converters for the env's spaces, which a subclass may have replaced since ``__init__``."""
        schema, env = self.last_schema, self.env
        if env.observation_space is not schema.observation.space or env.action_space is not schema.action.space:
            schema = self.last_schema = type(schema)(env.observation_space, env.action_space, self.notices)
        return schema

    # Beginning and ending

    def refuse_if_closed(self) -> None:
        if self._lifecycle.stopped is messages.forked:
            raise messages.forked()
        if self._lifecycle.closed:
            name = type(self.env).__name__
            raise EnvClosedError(f"This {name} is closed, and an env runs only once. Build a new env for each run.")

    def check(self, capabilities: Capabilities) -> None:
        """Raise if the env's constructor asked for something that the sampler lacks."""
        if self.realtime:
            capabilities.require(Feature.REALTIME)
        if self.schema.multi_agent:
            capabilities.require(Feature.SEVERAL_AGENTS)

    def attach(self, capabilities: Capabilities) -> None:
        """Refuse the driver what the sampler lacks. If it was started early and has used that, it is stopped."""
        self.check(capabilities)
        try:
            self._lifecycle.set_capabilities(capabilities)
        except Exception:
            self._supervisor.stop_episodes()
            self._lifecycle.wait_for_hooks()
            raise

    @property
    def trains(self) -> bool:
        return self._lifecycle.capabilities.trains

    def bound_action_timeout(self, seconds: float | None) -> None:
        """Hold the driver to the server's ``action_timeout`` too. The server alone cannot stop a run of fallbacks."""
        bounds = [bound for bound in (self._own_action_timeout, seconds) if bound is not None]
        self._lifecycle.action_timeout = min(bounds, default=None)

    def begin(self) -> None:
        """Start ``run()``, unless it has been."""
        self._supervisor.begin_sampling()

    def outlive_main_thread(self) -> None:
        """Keep the env open for as long as any non-daemon thread lives, since any of them may be its driver."""
        self._supervisor.owner_thread = None

    def stop(self, cause: BaseException | None = None) -> None:
        """Abort the open episodes with ``cause``, and refuse further calls. Unlike ``close``, it waits for nothing."""
        self._supervisor.stop_episodes(cause)

    def close(self) -> None:
        self._supervisor.close_env()

    def run_to_end(self, serve: Callable[[], object]) -> EpisodeStats:
        """Call ``serve`` until the env stops, close the env whatever happens, and raise what ``run()`` raised."""
        cause = None
        try:
            with contextlib.suppress(*STOPS):
                serve()
        except BaseException as error:
            cause = error
            raise
        finally:
            try:
                self._supervisor.stop_episodes(cause)
            finally:
                self.close()
        if self._supervisor.failure is not None:
            raise self._supervisor.failure
        return self.stats()

    @property
    def closed_in_order(self) -> bool:
        """Whether the env's work is over, as opposed to cut short by a signal or an exception."""
        return self._lifecycle.closed_in_order

    def on_stop(self, waker: Waker) -> None:
        """Call ``waker`` once, when the env is closed or its ``run()`` ends."""
        self._lifecycle.on_stop(waker)

    # Steps

    def take(self, deadline: float | None = None, limit: int | None = None, *, bulk: bool = False) -> list[Step]:
        """Wait for steps, and return the oldest. After a stop, it delivers what is queued, and then raises.

        If Ctrl-C cut an earlier call short, an episode's last step may come without the step before it.

        Args:
            deadline: When to return with nothing, by ``clock``.
            limit: The most steps to return. With 0 it only waits until there are enough to be worth taking.
            bulk: Several steps of one episode may come together.
        """
        if self._step_queue.unanswered and not self._lifecycle.capabilities.overlapping:
            with self._lifecycle.lock:
                episodes = [step.episode for step in self._step_queue.unanswered]
            self.abort(episodes, None, "because the sampler was interrupted before it had answered")
        return self._step_queue.take(deadline, limit, bulk)

    def notify(self, waker: Waker) -> None:
        """For a sampler that never waits in ``take``: call ``waker`` once, when there is something to take."""
        self._step_queue.notify(waker)

    def take_decided(self, limit: int | None = None) -> list[Step]:
        """The oldest steps, up to the first that needs an answer. It never waits or raises, so any thread may call."""
        return self._step_queue.take_decided(limit)

    def answer(self, steps: Sequence[Step], actions: Sequence[ByAgent], weights_version: int | None = None) -> None:
        """Hand out the policy's actions. A bad one, such as NaN, aborts its episode, reaches no motor, and raises."""
        good_steps, good_actions, failure = [], [], None
        for step, by_agent in zip(steps, actions):
            try:
                good_actions.append(self.last_schema.policy_actions(by_agent) if step.actions is None else step.actions)
                good_steps.append(step)
            except InvalidStepError as error:
                failure = error
                self.abort([step.episode], error)
        self._step_queue.answer(good_steps, good_actions, weights_version)
        if failure:
            raise failure

    def abort(
        self,
        episodes: Sequence[Record] | None,
        error: BaseException | None,
        reason: str = "",
        *,
        raised: bool = False,
        outcome: Outcome = Outcome.ABORTED,
        fault: bool = True,
    ) -> None:
        """Abort these episodes, or all that are open. A start that is still waiting for a slot begins again.

        Args:
            reason: For messages, if there is no error: "because ...".
            raised: A call that is waiting in one of ``episodes`` raises ``error``, not ``EpisodeClosedError``.
            outcome: For episodes that the server has reaped or evicted, so that both ends report the same.
            fault: False if nothing went wrong, so that ``max_aborts`` does not count it.
        """
        self._lifecycle.abort(episodes, Abort(error, reason, raised, outcome, fault))
        aborted = set(episodes or ())
        with self._lifecycle.lock:
            self.forget([step for step in self._step_queue.unanswered if episodes is None or step.episode in aborted])

    def forget(self, steps: Iterable[Step]) -> None:
        """These steps, of closed episodes, will never be answered. If one is after all, the answer goes nowhere."""
        self._step_queue.forget(steps)

    def serving(self) -> _Serving:
        """Any exception in the block aborts the open episodes, so that the device is safe while it is dealt with."""
        return _Serving(self)

    # Snapshots, which are copies of the policy that decide in the driver's own thread

    def set_decider(self, decider: InlineDecider | None) -> None:
        """Have threads get their actions from ``decider``. What it raises aborts the episodes, and ends a ``take``."""
        self._step_queue.set_decider(None if decider is None else _CheckedDecider(self, decider))

    def wake(self) -> None:
        """Have a waiting ``take`` return the decided steps that are queued, however few."""
        with self._lifecycle.lock:
            self._step_queue.wake_sampler()

    def publish(self, snapshot: Any, sampling: bool) -> None:
        """Offer a snapshot, or None, to a server's clients. ``sampling`` is False while the learner updates."""
        self._published = (snapshot, sampling)
        for subscriber in self._subscribers:
            subscriber(snapshot, sampling)

    @property
    def subscribed(self) -> bool:
        return bool(self._subscribers)

    def subscribe(self, subscriber: Callable[[Any, bool], object]) -> None:
        """Call ``subscriber`` now, and at each ``publish``."""
        self._subscribers.append(subscriber)
        subscriber(*self._published)

    # Pauses and holds. A listener may call all but ``abort_for_pause``.

    def hold_starts(self, held: bool, source: str = "sampler") -> None:
        """While any source holds them, starts wait. That counts against no timeout, and ``resume`` does not end it."""
        self._lifecycle.hold_starts(source, held)

    @property
    def starts_held(self) -> bool:
        return bool(self._lifecycle.pauses.holds)

    def set_pause(self, source: str, reason: str | None) -> None:
        """Pause the env, or with no reason lift the pause of that source. ``OWN_PAUSE`` is that of ``env.pause()``."""
        self._lifecycle.set_pause(source, reason)

    def pauses(self) -> dict[str, str]:
        """The reason for each pause, by its source."""
        with self._lifecycle.lock:
            return dict(self._lifecycle.pauses.reasons)

    def abort_for_pause(self, which: Callable[[Record], bool] = lambda episode: True, *, wait: bool = False) -> None:
        """Abort those open episodes, which is no fault. With ``wait``, return when their hooks have."""
        self._lifecycle.abort_for_pause(which, wait)

    def is_paused(self) -> bool:
        return bool(self._lifecycle.pauses.reasons)

    def name_rig(self, name: str | None) -> None:
        """Later episodes have this as their ``rig``."""
        self.rig = name

    # Watching

    def listen(self, listener: Listener) -> None:
        with self._lifecycle.lock:
            self._lifecycle.listeners.append(listener)

    def stats(self) -> EpisodeStats:
        return self._lifecycle.stats()

    def activity(self, episode: Record) -> float | None:
        """When the driver last called. None while it waits for an action or a slot, and so is not idle."""
        return None if episode.opened_at is None or episode.progress.pending else episode.last_call

    def leaks(self) -> tuple[dict[str, int], OpenEpisode | None]:
        """Episodes that were reaped or evicted, by the line that started them; and the idlest open one."""
        with self._lifecycle.lock:
            idlest = self._lifecycle.leases.idlest
            return dict(self._lifecycle.history.leaks), idlest.describe(self.clock.now()) if idlest else None

    def drain_latencies(self) -> tuple[Sequence[float], float]:
        """The latest waits for an action since the previous call, and the worst. None are kept before the first."""
        return self._step_queue.drain_latencies()

    def count_lost(self, steps: int) -> None:
        self._lifecycle.count("lost_steps", steps)

    def count_unrecorded(self, steps: int) -> None:
        self._lifecycle.count("unrecorded_steps", steps)

    # Threads

    def spawn(self, target: Callable[[], None], role: str) -> None:
        """Start a thread that closing the env waits for."""
        if not self._lifecycle.workers.spawn(target, role):
            raise RuntimeError(f"Cannot start the {role} thread: the system has none left.")

    def wait_for(self, operation: Operation) -> None:
        """Block this thread, or suspend this task, until ``operation`` is done."""
        wait(operation, self.clock)


class _Serving:
    """Not a generator: Ctrl-C could leave one suspended, and it would abort the episodes whenever it was collected."""

    def __init__(self, port: Port) -> None:
        self._port = port

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._port.abort(None, error)


class _CheckedDecider:
    """Checks a decider's actions as ``Port.answer`` does a sampler's, so that NaN reaches no motor by this route."""

    def __init__(self, port: Port, decider: InlineDecider) -> None:
        self._port = port
        self._decider = decider

    @property
    def batch(self) -> int:
        return self._decider.batch

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        port = self._port
        try:
            choices = self._decider(steps, timeout)
            if not choices or steps[0].actions is not None:  # The driver has chosen, and gets none of these.
                return choices
            return [(port.last_schema.policy_actions(actions), decisions) for actions, decisions in choices]
        except Exception as error:
            port._step_queue.fail(error)
            port.abort([step.episode for step in steps], error)
            return None

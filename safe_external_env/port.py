"""The one way in for a sampler, which is whatever answers an env's steps: take, answer, abort."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from .core.capabilities import Capabilities, Feature
from .core.lifecycle import Lifecycle
from .core.records import ByAgent, Record, Step
from .core.reports import EpisodeStats, OpenEpisode
from .core.step_queue import Decider
from .errors import DriverStoppedError, EnvClosedError, InvalidStepError
from .process.supervisor import Supervisor
from .values.schema import Schema

STOPS = (DriverStoppedError, EnvClosedError)


class Port:
    """A step that was taken is answered, or its episode is aborted: by ``serving`` at once, else by the next take."""

    def __init__(self, lifecycle: Lifecycle, supervisor: Supervisor, schema: Schema, realtime: bool) -> None:
        self._lifecycle = lifecycle
        self._step_queue = lifecycle.step_queue
        self._supervisor = supervisor
        self._subscribers: list[Callable[[Any, bool], object]] = []
        self._published: tuple[Any, bool] = (None, False)
        self.env = supervisor.env
        self.last_schema = schema  # As of the last call. It is all that a step needs, and costs less than ``schema``.
        self.realtime = realtime
        self.stopped = supervisor.stopped  # Set once the env is being closed.
        self.clock = lifecycle.clock
        self.notices = lifecycle.notices
        self.sampler: Any = None  # For a sampler that has nowhere else to live.

    @property
    def schema(self) -> Schema:
        """The converters for the env's spaces, which a subclass may have replaced since ``__init__``."""
        schema, env = self.last_schema, self.env
        if env.observation_space is not schema.observation.space or env.action_space is not schema.action.space:
            schema = self.last_schema = type(schema)(env.observation_space, env.action_space, self.notices)
        return schema

    # Beginning and ending

    def check(self, capabilities: Capabilities) -> None:
        """Raise if the env was built for more than ``capabilities`` offer."""
        if self.realtime:
            capabilities.require(Feature.REALTIME)
        if self.schema.multi_agent:
            capabilities.require(Feature.SEVERAL_AGENTS)

    def attach(self, capabilities: Capabilities) -> None:
        """Hold the driver to ``capabilities``. If it was started early and has broken them, it is stopped."""
        self.check(capabilities)
        try:
            self._lifecycle.impose(capabilities)
        except Exception:
            self._supervisor.stop_episodes()
            self._lifecycle.wait_for_hooks()
            raise

    def begin(self) -> None:
        """Start ``run()``, unless it has been."""
        self._supervisor.begin_sampling()

    def close(self) -> None:
        self._supervisor.close_env()

    def run_to_end(self, serve: Callable[[], object]) -> EpisodeStats:
        """Call ``serve`` until the env stops, close the env by every route, and raise what ``run()`` raised."""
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

    # Steps

    def take(self, deadline: float | None = None, limit: int | None = None, *, bulk: bool = False) -> list[Step]:
        """Wait for steps, and return the oldest: at most one for each episode, unless in ``bulk``.

        With ``limit=0`` it only waits, as long as the decider's ``batch`` allows.
        Returns nothing once ``deadline`` has passed. After a stop, it delivers what is queued, then raises. After
        an interrupt, the last step of an episode may come whose earlier one the sampler never got to see.
        """
        if self._step_queue.unanswered and not self._lifecycle.capabilities.overlapping:
            self._abort_unanswered()
        return self._step_queue.take(deadline, limit, bulk)

    def notify(self, waker: Callable[[], object]) -> None:
        """For a sampler that never waits in ``take``: call ``waker`` once, when there is something to take."""
        self._step_queue.notify(waker)

    def take_settled(self, limit: int | None = None) -> list[Step]:
        """The oldest steps, up to the first that needs an answer. It never waits or raises, so any thread may call."""
        return self._step_queue.take_settled(limit)

    def answer(self, steps: Sequence[Step], actions: Sequence[ByAgent]) -> None:
        """Hand out the policy's actions. A bad one, such as NaN, aborts its episode and reaches no motor."""
        good, checked, failure, check = [], [], None, self.last_schema.policy_actions
        for step, by_agent in zip(steps, actions):
            try:
                checked.append(check(by_agent) if step.actions is None else step.actions)
                good.append(step)
            except InvalidStepError as error:
                failure = error
                self.abort([step.episode], error)
        self._step_queue.answer(good, checked)
        if failure:
            raise failure

    def abort(
        self, episodes: Sequence[Record] | None, error: BaseException | None, reason: str = "", *, raised: bool = False
    ) -> None:
        """Abort these episodes, or all that are open.

        Args:
            reason: For messages, if there is no error: "because ...".
            raised: A call that is waiting in one of ``episodes`` raises ``error``, not ``EpisodeClosedError``.
        """
        for episode in episodes or ():
            episode.raises = episode.raises or (raised and episode.report is None)
        self._lifecycle.abort(episodes, error, reason)
        with self._lifecycle.lock:
            unanswered, aborted = self._step_queue.unanswered, set(episodes or ())
            # Another sampler's thread may be waiting to answer; those answers go nowhere.
            for step in [s for s in unanswered if episodes is None or s.episode in aborted]:
                del unanswered[step]

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Any exception in the block aborts the open episodes, so that the device is safe while it is dealt with."""
        try:
            yield
        except BaseException as error:
            self.abort(None, error)
            raise

    # Snapshots

    def decide_inline(self, decider: Decider | None) -> None:
        """Have threads get their actions from ``decider``. What it raises aborts the episodes, and ends a ``take``."""
        with self._lifecycle.lock:
            self._step_queue.decider = None if decider is None else _Checked(self, decider)
            self._step_queue.wake()

    def wake(self) -> None:
        """Have a waiting ``take`` return the decided steps that are queued, however few."""
        with self._lifecycle.lock:
            self._step_queue.wake()

    def publish(self, snapshot: Any, sampling: bool) -> None:
        """Offer the sampler's present snapshot, or None, to an env that passes it on."""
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

    # Health

    def spawn(self, target: Callable[[], None], role: str) -> None:
        """Start a thread that closing the env waits for."""
        if not self._lifecycle.workers.spawn(target, role):
            raise RuntimeError(f"Cannot start the {role} thread: the system has none left.")

    def stats(self) -> EpisodeStats:
        return self._lifecycle.stats()

    def leaks(self) -> tuple[dict[str, int], OpenEpisode | None]:
        """Episodes that were reaped or evicted, by the line that started them; and the idlest open one."""
        with self._lifecycle.lock:
            idlest = self._lifecycle.leases.idlest
            return dict(self._lifecycle.history.leaks), idlest.describe(self.clock.now()) if idlest else None

    def drain_latencies(self) -> tuple[Sequence[float], float]:
        """The latest waits for an action since the previous call, and the worst. Starts the recording."""
        return self._step_queue.drain_latencies()

    def count_lost(self, steps: int) -> None:
        with self._lifecycle.lock:
            self._lifecycle.counts["lost_steps"] += steps

    def _abort_unanswered(self) -> None:
        with self._lifecycle.lock:
            episodes = [step.episode for step in self._step_queue.unanswered]
        self.abort(episodes, None, "because the sampler was interrupted before it had answered")


class _Checked:
    def __init__(self, port: Port, decider: Decider) -> None:
        self._port = port
        self._decider = decider

    @property
    def batch(self) -> int:
        return self._decider.batch

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        port = self._port
        try:
            choices = self._decider(steps, timeout)
            if not choices or steps[0].actions is not None:
                return choices
            check = port.last_schema.policy_actions
            return [(check(actions), decisions) for actions, decisions in choices]
        except Exception as error:
            port._step_queue.fail(error)
            port.abort([step.episode for step in steps], error)
            return None

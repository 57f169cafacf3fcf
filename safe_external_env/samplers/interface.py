"""What every sampler uses. A sampler is whatever answers an env's steps: a trainer, ``play``, or a connection.

The driver's ``get_action`` puts a ``Step`` into the env's queue, and waits. A sampler's loop is this::

    handle = handle_of(env)
    handle.attach(capabilities)         # Say what the sampler cannot do, so that the driver is refused that.
    handle.begin()                      # Start the driver's run().
    while True:
        steps = handle.take()           # Their observations, rewards and infos.
        handle.answer(steps, actions)   # get_action returns.

A sampler that has a snapshot of its policy may call ``set_decider``. The driver then computes most actions itself, and
the sampler takes those steps only to store them.

The samplers, and when each is used:

- ``play.py``: for ``play``, and through ``cli/serve.py`` for the command ``serve``.
- ``rllib/runner/``: on RLlib's new API stack, from Ray 2.53 on. ``rllib/choice.py`` has the exceptions.
- ``gymnasium_sampler.py``: when a trainer calls the env's ``reset`` and ``step``, as RLlib's own runner does.
- ``rllib/old_stack/``: on RLlib's old API stack.
- ``remote/client/relay.py``: for ``connect`` and ``PolicyClient``. The server is an env with a sampler of its own.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Callable

from ..core.capabilities import Capabilities
from ..core.episode_state import Abort, ByAgent, EpisodeState, Step
from ..core.lifecycle import Lifecycle
from ..core.overrides import StartRequests
from ..core.reports import EpisodeStats, Outcome
from ..core.step_queue import InlineDecider
from ..errors import DriverStoppedError, EnvClosedError, InvalidStepError
from ..process.supervisor import Supervisor
from ..values.schema import Schema
from .snapshot_offer import SnapshotOffer

PRIVATE_NAME = "_safe_external_env"  # The env's attribute for its handle. A subclass may use every other name.
STOPS = (DriverStoppedError, EnvClosedError)  # What ``take`` raises once no more steps will come.


def handle_of(env: object) -> EnvHandle:
    handle = getattr(env, "__dict__", {}).get(PRIVATE_NAME)
    if not isinstance(handle, EnvHandle):
        raise TypeError(f"Expected a SafeExternalEnv, but got {env!r}. Pass an instance of your subclass, unwrapped.")
    return handle


def record_to(env: object, record: Any) -> None:
    """Act on a ``record=`` argument."""
    if record is not None:
        from .. import recording  # Only now, so that whoever does not record pays nothing.

        recording.attach(handle_of(env), record)


class EnvHandle:
    """The library's side of one env.

    No driver is left waiting: a step that was taken is answered, or its episode is aborted. That happens at once
    inside ``serving``, and otherwise at the next ``take``.

    Attributes:
        lifecycle: The episodes, their pauses and their counts.
        supervisor: The thread of ``run()``, and the order in which the env closes.
        snapshots: The copy of the policy that a server offers to its clients.
        last_schema: What ``schema`` last returned: the one that checked the queued steps.
        rig: The name that later episodes have in logs and recordings.
        paused_rigs: A server sets this, so that a sampler can say why it waits.
        sampler: The Gymnasium env keeps its sampler here, since it may add no attribute to the env.
    """

    def __init__(
        self, env: Any, lifecycle: Lifecycle, schema_class: type[Schema], *, realtime: bool, exclusive: str | None
    ) -> None:
        self.env = env
        self.realtime = realtime
        self.lifecycle = lifecycle
        self.clock = lifecycle.clock
        self.notices = lifecycle.notices
        self.step_queue = lifecycle.step_queue
        self.start_requests = StartRequests(env, lifecycle)
        self.supervisor = Supervisor(env, lifecycle, exclusive, realtime=realtime)
        self.snapshots = SnapshotOffer()
        self.last_schema = schema_class(env.observation_space, env.action_space, self.notices)
        self.rig: str | None = None
        self.paused_rigs: Callable[[], list[str]] = list
        self.sampler: Any = None

    @property
    def schema(self) -> Schema:
        """The converters for the env's spaces, which a subclass may have replaced since ``__init__``."""
        schema, env = self.last_schema, self.env
        if env.observation_space is not schema.observation.space or env.action_space is not schema.action.space:
            schema = self.last_schema = type(schema)(env.observation_space, env.action_space, self.notices)
        return schema

    def attach(self, capabilities: Capabilities) -> None:
        """Refuse the driver what the sampler lacks. If it was started early and has used that, it is stopped."""
        capabilities.check_env(self.realtime, self.schema.multi_agent)
        try:
            self.lifecycle.set_capabilities(capabilities)
        except Exception:
            self.supervisor.stop_episodes()
            self.lifecycle.wait_for_hooks()
            raise

    def begin(self) -> None:
        """Start ``run()``, unless it has been. The env then stays open as long as the caller's thread lives."""
        self.supervisor.owner_thread = threading.current_thread()
        if self.env.ident is None:
            self.env.start()  # A subclass may override it, and RLlib would call the override.

    def take(self, deadline: float | None = None, limit: int | None = None, *, bulk: bool = False) -> list[Step]:
        """Wait for steps, and return the oldest. After a stop, it delivers what is queued, and then raises.

        If Ctrl-C cut an earlier call short, an episode's last step may come without the step before it.

        Args:
            deadline: When to return with nothing, by ``clock``. With 0 it does not wait.
            limit: The most steps to return. With 0 it only waits until there are enough to be worth taking.
            bulk: Several steps of one episode may come together.
        """
        if self.step_queue.unanswered and not self.lifecycle.capabilities.overlapping:
            with self.lifecycle.lock:
                episodes = [step.episode for step in self.step_queue.unanswered]
            self.abort(episodes, None, "because the sampler was interrupted before it had answered")
        return self.step_queue.take(deadline, limit, bulk)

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
        self.step_queue.answer(good_steps, good_actions, weights_version)
        if failure:
            raise failure

    def abort(
        self,
        episodes: Sequence[EpisodeState] | None,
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
        self.lifecycle.abort(episodes, Abort(error, reason, raised, outcome, fault))
        aborted, queue = set(episodes or ()), self.step_queue
        with self.lifecycle.lock:
            queue.forget([step for step in queue.unanswered if episodes is None or step.episode in aborted])

    def serving(self) -> _Serving:
        """Any exception in the block aborts the open episodes, so that the device is safe while it is dealt with."""
        return _Serving(self)

    def set_decider(self, decider: InlineDecider | None) -> None:
        """Have the driver's threads ask ``decider``, a copy of the policy, so that they wait for no other thread.

        ``take`` then gives steps that have their actions already. What ``decider`` raises aborts the episodes, and
        is raised by ``take`` too.
        """
        self.step_queue.set_decider(None if decider is None else _CheckedDecider(self, decider))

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
                self.supervisor.stop_episodes(cause)
            finally:
                self.supervisor.close_env()
        if self.supervisor.failure is not None:
            raise self.supervisor.failure
        return self.lifecycle.stats()

    def close(self, own_close: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Any:
        """The body of ``env.close()``. Code in checkpoints of release 0.1.0 calls this, so it keeps its name.

        A sampler calls ``supervisor.close_env()``, which runs a subclass's own ``close`` too.
        """
        return self.supervisor.close(own_close, *args, **kwargs)


class _Serving:
    """Not a generator: Ctrl-C could leave one suspended, and it would abort the episodes whenever it was collected."""

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._handle.abort(None, error)


class _CheckedDecider:
    """Checks a decider's actions as ``answer`` does a sampler's, so that NaN reaches no motor by this route."""

    def __init__(self, handle: EnvHandle, decider: InlineDecider) -> None:
        self._handle = handle
        self._decider = decider

    @property
    def batch(self) -> int:
        return self._decider.batch

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        handle = self._handle
        try:
            choices = self._decider(steps, timeout)
            if not choices or steps[0].actions is not None:  # The driver has chosen, and gets none of these.
                return choices
            return [(handle.last_schema.policy_actions(actions), decisions) for actions, decisions in choices]
        except Exception as error:
            handle.step_queue.fail(error)
            handle.abort([step.episode for step in steps], error)
            return None

"""The class that users subclass."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Mapping
from typing import Any, Callable, Literal, NoReturn

from .compat.private_parts import PrivateParts
from .compat.subclassing import CloseMethod, EnvType, MissingHandle, not_picklable
from .core import overrides
from .core.clock import Clock
from .core.episode_state import EpisodeState
from .core.get_action import ActionRequest, ChosenActions
from .core.hooks import Hook
from .core.lifecycle import Lifecycle
from .core.reports import EpisodeReport, EpisodeStats, OpenEpisode
from .core.start import open_episode
from .core.waiting import awaiting_task
from .episode import Episode, users_line
from .errors import InvalidStepError
from .gymnasium_env import GymnasiumEnv
from .rllib import versions
from .samplers.interface import PRIVATE_NAME, EnvHandle, record_to
from .values import arguments, spaces
from .values.converters import refusal
from .values.infos import InfoCopier
from .values.schema import MultiAgentSchema, Schema, flag

if versions.RAY:
    from .rllib.exit import job_exit


class SafeExternalEnv(GymnasiumEnv, PrivateParts, versions.UpstreamEnv, metaclass=EnvType):
    """An env that runs its own loop, in ``run()``, and asks the policy for actions.

    Every method may be called from any thread. A call that raises ``InvalidStepError`` has no effect. Values are copied
    into their space's types, from lists, ``Decimal``s and tensors too, and a number may stand for an array of one.

    The env is a thread, a ``gymnasium.Env`` and, where RLlib is installed, RLlib's ``ExternalEnv``. A subclass may use
    any name but ``_safe_external_env``. A seed in the config seeds ``np_random`` before ``run()``, except on Ray 2.2.

    Args:
        action_space, observation_space: Of Gymnasium or ``gym``. With None, the config must give them.
        max_concurrent: The most episodes that may be open at once; None for no limit.
        on_limit: What a start does at the limit: ``"raise"``, ``"wait"`` for a slot in order of arrival, or
            ``"evict"`` the episode that has been idle longest, which is the oldest if all wait for the policy. Even
            ``"raise"`` waits 2 s, or the start's ``timeout``, for a slot whose hook is still running.
        idle_timeout: Seconds without a call after which an episode is reaped; None for never. That is final, even if
            the whole process stood still. The default lets a slow plant take a step each quarter of an hour.
        action_timeout: Seconds without an action after which the episode is aborted; None for never. A run of
            fallbacks counts as that, across episodes too while the policy answers nothing.
        max_aborts: After so many episodes in a row were aborted or reaped, the env pauses itself until ``resume``.
            A pause, a lost connection and a shutdown do not count.
        realtime: Keep serving actions while the learner updates. Needs Ray 2.53 or later.
        exclusive: The name of a device that only one driver on this machine may use at a time.
        record: A folder, or a ``Recorder``, in which to keep every step. Needs the extra ``record``.
    """

    _safe_external_env = MissingHandle()

    def __init__(
        self,
        action_space: Any,
        observation_space: Any,
        max_concurrent: int | None = None,
        *,
        on_limit: Literal["raise", "wait", "evict"] = "raise",
        idle_timeout: float | None = 3600.0,
        action_timeout: float | None = None,
        max_aborts: int | None = None,
        realtime: bool = False,
        exclusive: str | None = None,
        record: Any = None,
        _clock: Clock | None = None,
    ) -> None:
        if not isinstance(self, SafeExternalEnv):
            raise TypeError(
                f"The first argument of __init__ must be the env, but it is {self!r}. Pass self, as in "
                "`ExternalEnv.__init__(self, action_space, observation_space)`."
            )
        multi_agent = isinstance(self, versions.UpstreamMultiAgentEnv)
        action_space = arguments.space(action_space, "action_space", multi_agent)
        observation_space = arguments.space(observation_space, "observation_space", multi_agent)
        arguments.same_agents(action_space, observation_space)
        lifecycle = Lifecycle(
            max_concurrent=arguments.limit(max_concurrent),
            on_limit=arguments.on_limit(on_limit),
            idle_timeout=arguments.seconds(idle_timeout, "idle_timeout"),
            action_timeout=arguments.seconds(action_timeout, "action_timeout"),
            max_aborts=arguments.limit(max_aborts, "max_aborts"),
            find_hook=lambda: _own_hook(self),
            clock=_clock,
        )
        # Upstream's class is a thread. Its constructor is skipped, since we replace all else that it sets up.
        threading.Thread.__init__(self, name=f"{type(self).__name__}.run", daemon=True)
        self.action_space = spaces.translate(action_space, versions.SPACES)
        self.observation_space = spaces.translate(observation_space, versions.SPACES)
        if self.metadata is GymnasiumEnv.metadata:  # Vector envs write to it, and all envs would share the change.
            self.metadata = dict(self.metadata)
        self.__dict__[PRIVATE_NAME] = EnvHandle(
            self,
            lifecycle,
            MultiAgentSchema if multi_agent else Schema,
            realtime=arguments.switch(realtime, "realtime"),
            exclusive=arguments.device_name(exclusive),
        )
        record_to(self, record)

    def run(self) -> Any:
        """Override this with the loop that drives the episodes. It has a thread of its own, and may be ``async``."""
        raise NotImplementedError(f"{type(self).__name__} must define run(), the loop that drives its episodes.")

    def on_episode_closed(self, report: EpisodeReport) -> Any:
        """Override this to make the device safe. It runs exactly once for each episode, on any thread.

        The episode's slot is freed when it returns. An exception is logged, and goes no further. If it is
        ``async``, it runs on the loop that started the episode, or on a new one if that has stopped, and no other task
        can cancel it. A plain one is safer, since it runs even while the loop is frozen.

        It never waits for the learner, and hooks that block run side by side. A plain one stays off the main thread,
        where Ctrl-C could cut it short. Keep it brief, and never wait for a lock that a frozen driver may hold.
        """

    def episode(
        self,
        episode_id: str | None = None,
        training_enabled: bool = True,
        *,
        timeout: float | None = None,
        explore: bool = True,
        stop: Callable[[], object] | None = None,
    ) -> Episode:
        """An episode for a ``with`` or ``async with`` block, which starts it and cannot leave it open.

        Args:
            stop: Switches the device off. It is called on any thread when the episode closes, before
                ``on_episode_closed``, even while the driver hangs. If the driver was still in the block then, it is
                called again as the driver leaves, so it must be safe to repeat. Should another episode have the
                device by then, that one is aborted first. Two episodes have one device if ``max_concurrent`` is 1, or
                if their ``stop`` does the same to the same objects, so let it capture nothing of one episode, such as
                its number. If it is ``async``, it runs on the loop that started the episode, and only while that is
                not blocked.
        """
        stop = arguments.stop_function(stop)
        return Episode(self._safe_external_env, episode_id, training_enabled, timeout, explore, stop)

    def start_episode(
        self,
        episode_id: str | None = None,
        training_enabled: bool = True,
        *,
        timeout: float | None = None,
        explore: bool = True,
    ) -> str:
        """Open an episode, and return its id.

        Args:
            episode_id: An id that has not been used; None for a fresh one.
            training_enabled: False to have the episode served but not trained on.
            timeout: The longest wait for a slot, and for the end of a pause, in seconds.
            explore: False for the policy's best actions. With ``training_enabled=False``, an evaluation.

        Raises:
            TooManyEpisodesError: No slot is free, or none became free in time, or a pause outlasted ``timeout``.
        """
        handle = self._safe_external_env
        if not overrides.hashable(episode_id):
            raise refusal("episode_id", "a string", episode_id, "Pass one, or None for a fresh id.")
        request = handle.start_requests.find(episode_id)  # From an Episode, or a server's RemoteDriver.
        timeout = arguments.seconds(request.options.get("timeout", timeout), "timeout", may_be_zero=True)
        if episode_id is None:
            episode_id = uuid.uuid4().hex
        trains = flag(training_enabled, "training_enabled")
        explores = flag(request.options.get("explore", explore), "explore")
        started_at = request.started_at or users_line()

        def new_episode() -> EpisodeState:
            fields = {"rig": handle.rig, "stop": request.stop, "loop": awaiting_task.loop}
            episode = EpisodeState(episode_id, trains, started_at, explores, **fields | request.for_episode)
            request.episodes.append(episode)
            return episode

        handle.supervisor.watch()
        open_episode(handle.lifecycle, new_episode, timeout)
        return episode_id

    def get_action(
        self, episode_id: str, observation: Any, *, timeout: float | None = None, fallback: Any = None
    ) -> Any:
        """Record an observation, and wait for the policy's action.

        Args:
            timeout: The longest wait, in seconds.
            fallback: The action to return, and to store, when that has passed. Without one, the episode is aborted.
                The step's info gets ``"fallback": True``, and the policy still sees the observation, so its recurrent
                state stays right. Another thread that computes in pure Python can delay a fallback by 5 ms.

        Raises:
            EpisodeClosedError: The episode is closed, or closed during the wait.
            ActionTimeoutError: No action came in time, and the episode is aborted.
        """
        handle = self._safe_external_env
        # An override that was written for RLlib's signature cannot pass on timeout and fallback. They wait here.
        schema, carried = handle.schema, overrides.options_for(handle.lifecycle, episode_id, "get_action")
        if carried:
            timeout, fallback = carried.get("timeout", timeout), carried.get("fallback", fallback)
        try:
            observations = {episode_id: schema.observations(observation)}
            if fallback is not None:
                fallback = _fallback(schema, fallback, timeout)
            if timeout is not None:
                timeout = arguments.seconds(timeout, "timeout", may_be_zero=True)
        except (ValueError, TypeError):
            # A refused call still shows that the driver is alive. And if the episode is closed, this says so instead.
            handle.lifecycle.keep_alive(episode_id)
            raise
        request = ActionRequest(handle.lifecycle, observations, timeout=timeout, fallback=fallback)
        return schema.for_driver(request.wait()[episode_id])

    def get_actions(self, observations: Mapping[str, Any]) -> dict[str, Any]:
        """As ``get_action`` for many episodes, which share one forward pass. Takes all or none.

        An episode that closes during the wait is left out, and looking it up raises ``EpisodeClosedError``.
        """
        handle = self._safe_external_env
        schema = handle.schema
        if not isinstance(observations, Mapping):
            raise refusal("observations", "a dict by episode id", observations, "Pass {episode_id: observation}.")
        converted = schema.observations_at_once(observations) or _one_by_one(handle, observations)
        actions = ActionRequest(handle.lifecycle, converted).wait()
        for episode_id, by_agent in actions.items():
            actions[episode_id] = schema.for_driver(by_agent)
        return actions

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Record an observation and the action that the driver chose itself, on the env's scale.

        It makes a step of its own. To correct the action of ``get_action``, call ``log_applied`` instead.
        """
        handle = self._safe_external_env
        schema = handle.schema
        handle.lifecycle.keep_alive(episode_id)
        observations = schema.observations(observation)
        # On a server, this is set if the client's snapshot chose the action. See RemoteDriver.log_decided.
        decided = overrides.options_for(handle.lifecycle, episode_id, "log_action").get("_decided")
        chosen = decided.chosen(observation, action) if decided else ChosenActions(schema.actions(action))
        ActionRequest(handle.lifecycle, {episode_id: observations}, chosen=chosen).wait()

    def log_applied(self, episode_id: str, action: Any) -> None:
        """Replace the last action with the one that the device really got, as after a clamp or a takeover.

        A second call replaces the first. The step's info gets ``"proposed_action"`` and ``"applied_action"``.
        """
        handle = self._safe_external_env
        handle.lifecycle.keep_alive(episode_id)
        handle.lifecycle.replace_actions(episode_id, handle.schema.actions(action))

    def log_returns(self, episode_id: str, reward: float, info: Any = None) -> None:
        """Credit the last action. Until the next observation, rewards add up and infos are merged.

        A reward before the first action counts only in the report, since no action has earned it. An info belongs to
        one step, and one that is not a dict is stored under the key ``"info"``.
        """
        handle = self._safe_external_env
        schema = handle.schema
        try:
            rewards, infos = schema.rewards(reward), schema.infos(info)
        except InvalidStepError:
            handle.lifecycle.keep_alive(episode_id)
            raise
        handle.lifecycle.credit(episode_id, rewards, infos)

    def end_episode(self, episode_id: str, observation: Any, *, truncated: bool = False) -> None:
        """Close the episode and run ``on_episode_closed``. An episode with no action gives no data.

        Args:
            observation: The last one. None repeats the one before, with ``"observation_repeated": True`` in the info.
            truncated: True if the task could have gone on, as at a time limit.
        """
        handle = self._safe_external_env
        handle.lifecycle.keep_alive(episode_id)
        carried = overrides.options_for(handle.lifecycle, episode_id, "end_episode")
        truncated = flag(carried.get("truncated", truncated), "truncated")
        handle.lifecycle.end(episode_id, handle.schema.last_observations(observation), truncated)

    def pause(self, *, abort: bool = False) -> None:
        """Have each start wait for ``resume``, up to its ``timeout``, under any ``on_limit``. Open episodes may finish.

        Args:
            abort: Abort the open episodes now, and return when their hooks have.
        """
        self._safe_external_env.lifecycle.pause(arguments.switch(abort, "abort"))

    def resume(self) -> None:
        """End a pause by ``pause`` or ``max_aborts``, and count the aborts from zero again."""
        self._safe_external_env.lifecycle.resume()

    def episode_stats(self) -> EpisodeStats:
        return self._safe_external_env.lifecycle.stats()

    def open_episodes(self) -> list[OpenEpisode]:
        """The open episodes, oldest first, each with the line that started it."""
        return self._safe_external_env.lifecycle.open_episodes()

    def start(self) -> None:
        """Start ``run()``, once. A sampler calls this when it first needs a step.

        Raises:
            DeviceClaimedError: Another driver holds the ``exclusive`` name.
        """
        supervisor = self._safe_external_env.supervisor
        if versions.RAY and job_exit.in_worker():
            InfoCopier.in_worker = True  # From here, infos are pickled on their way to the learner.
        if supervisor.start() and versions.RAY:
            job_exit.follow(supervisor)

    @CloseMethod
    def close(self) -> None:
        """Abort the open episodes, wake all blocked callers, and let ``run()`` unwind.

        It waits up to 10 s for the hooks, runs a subclass's own ``close`` once (which may be ``async``), waits up to
        3 s for ``run()``, and gives up the ``exclusive`` name. It may be repeated. On a loop that an ``async`` hook
        needs, it returns at once, and finishes on another thread.
        """
        self._safe_external_env.close()

    def to_base_env(self, make_env: Any = None, num_envs: int = 1, *args: Any, **kwargs: Any) -> Any:
        """The env as RLlib's old API stack samples it."""
        from .rllib.old_stack.base_env import ExternalBaseEnv

        if num_envs != 1:
            raise ValueError(
                f"An external env runs concurrent episodes itself, so RLlib cannot make {num_envs} copies of it "
                "in one worker. Set num_envs_per_worker (num_envs_per_env_runner on later Ray) to 1."
            )
        return ExternalBaseEnv(self._safe_external_env)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise not_picklable(self)

    def __repr__(self) -> str:
        handle = vars(self).get(PRIVATE_NAME)
        if handle is None:
            return f"<{type(self).__name__} not initialised>"
        lifecycle = handle.lifecycle
        limit = "" if lifecycle.slots.limit is None else f"/{lifecycle.slots.limit}"
        state = "closed" if lifecycle.closed else f"{len(lifecycle.open)}{limit} episodes open"
        return f"<{type(self).__name__} {state}>"

    __str__ = __repr__


def _own_hook(env: SafeExternalEnv) -> Hook | None:
    """None if the user has defined none, so that a task of asyncio can end an episode without a thread."""
    hook = env.on_episode_closed
    return None if getattr(hook, "__func__", None) is _NO_HOOK else hook


_NO_HOOK = SafeExternalEnv.on_episode_closed


def _one_by_one(handle: EnvHandle, observations: Mapping[str, Any]) -> dict[str, Any]:
    """The converted observations of ``get_actions``. An error names the episode."""
    schema, converted = handle.schema, {}
    for episode_id, observation in observations.items():
        try:
            converted[episode_id] = schema.observations(observation)
        except InvalidStepError as error:
            for each in observations:
                handle.lifecycle.keep_alive(each)
            raise InvalidStepError(f"Episode {episode_id!r}: {error}") from None
    return converted


def _fallback(schema: Schema, fallback: Any, timeout: float | None) -> Any:
    if timeout is None:
        raise InvalidStepError("A fallback is used when `timeout` has passed, but there is none. Pass timeout too.")
    try:
        return schema.actions(fallback)
    except InvalidStepError as error:
        raise InvalidStepError(f"The fallback: {error}") from None

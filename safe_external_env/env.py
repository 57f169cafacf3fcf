"""The class that users subclass."""

from __future__ import annotations

import os
import sys
import threading
import uuid
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any, Literal, NoReturn

from . import arguments
from .core.clock import Clock
from .core.lifecycle import Actions, Lifecycle
from .core.records import Record
from .core.reports import EpisodeReport, EpisodeStats, OpenEpisode
from .episode import Episode
from .errors import InvalidStepError
from .process.driver import Driver
from .rllib import job_exit, versions
from .rllib.base_env import ExternalBaseEnv
from .samplers.face import GymnasiumFace
from .subclassing import PRIVATE_NAME, CloseMethod, EnvType, MissingDriver, not_initialised, not_picklable
from .values import spaces
from .values.converters import refusal
from .values.schema import MultiAgentSchema, Schema, flag

_PACKAGE = os.path.dirname(__file__) + os.sep


class SafeExternalEnv(GymnasiumFace, versions.UpstreamEnv, metaclass=EnvType):
    """An env that runs its own loop, in ``run()``, and asks the policy for actions.

    Every method may be called from any thread. A call that raises ``InvalidStepError`` has no effect.

    Args:
        max_concurrent: The most episodes that may be open at once; None for no limit.
        on_limit: What a start does at the limit: ``"raise"``, ``"wait"`` for a slot in order of arrival,
            or ``"evict"`` the episode that has been idle longest.
        idle_timeout: Seconds without a call after which an episode is reaped; None for never.
        action_timeout: Seconds without an action after which the episode is aborted; None for never.
        realtime: Keep serving actions while the learner updates. Needs ``ExternalEnvRunner``.
        exclusive: The name of a device that only one driver on this machine may use at a time.
    """

    _safe_external_env = MissingDriver()

    def __init__(
        self,
        action_space: Any,
        observation_space: Any,
        max_concurrent: int | None = None,
        *,
        on_limit: Literal["raise", "wait", "evict"] = "raise",
        idle_timeout: float | None = 3600.0,
        action_timeout: float | None = None,
        realtime: bool = False,
        exclusive: str | None = None,
        _clock: Clock | None = None,
    ) -> None:
        multi_agent = isinstance(self, versions.UpstreamMultiAgentEnv)
        action_space = arguments.space(action_space, "action_space", multi_agent)
        observation_space = arguments.space(observation_space, "observation_space", multi_agent)
        arguments.same_agents(action_space, observation_space)
        lifecycle = Lifecycle(
            max_concurrent=arguments.limit(max_concurrent),
            on_limit=arguments.policy(on_limit),
            idle_timeout=arguments.seconds(idle_timeout, "idle_timeout"),
            action_timeout=arguments.seconds(action_timeout, "action_timeout"),
            hook=lambda report: self.on_episode_closed(report),
            clock=_clock,
        )
        # Upstream's constructor is passed over: all else that it makes is replaced here.
        threading.Thread.__init__(self, name=f"{type(self).__name__}.run", daemon=True)
        self.action_space = spaces.translate(action_space, versions.SPACES)
        self.observation_space = spaces.translate(observation_space, versions.SPACES)
        if self.metadata is GymnasiumFace.metadata:  # Vector envs write to it.
            self.metadata = dict(self.metadata)
        self.__dict__[PRIVATE_NAME] = Driver(
            self,
            lifecycle,
            MultiAgentSchema if multi_agent else Schema,
            realtime=arguments.switch(realtime, "realtime"),
            exclusive=arguments.device_name(exclusive),
        )

    def run(self) -> None:
        """Override this with the loop that drives the episodes. It runs in a thread of its own."""
        raise NotImplementedError(f"{type(self).__name__} must define run(), the loop that drives its episodes.")

    def on_episode_closed(self, report: EpisodeReport) -> None:
        """Override this to make the device safe. It runs exactly once for each episode, on any thread.

        The episode's slot is freed when it returns. An exception is logged, and goes no further.
        """

    def episode(
        self, episode_id: str | None = None, training_enabled: bool = True, *, timeout: float | None = None
    ) -> Episode:
        """An episode for a ``with`` block, which starts it and cannot leave it open."""
        return Episode(self._safe_external_env, episode_id, training_enabled, timeout)

    def start_episode(
        self, episode_id: str | None = None, training_enabled: bool = True, *, timeout: float | None = None
    ) -> str:
        """Open an episode, and return its id.

        Args:
            episode_id: An id that has not been used; None for a fresh one.
            training_enabled: False to have the episode served but not trained on.
            timeout: The longest wait for a slot, in seconds.

        Raises:
            TooManyEpisodesError: No slot is free, or none became free in time.
        """
        driver = self._safe_external_env
        channel = vars(driver.side_channel)
        timeout = arguments.seconds(channel.get("timeout", timeout), "timeout", may_be_zero=True)
        if episode_id is None:
            episode_id = uuid.uuid4().hex
        elif not _hashable(episode_id):
            raise refusal("episode_id", "a string", episode_id, "Pass one, or None for a fresh id.")
        record = Record(episode_id, flag(training_enabled, "training_enabled"), _users_line())
        if channel.get("records") is not None:
            channel["records"].append(record)
        driver.watch()
        driver.lifecycle.start(record, timeout)
        return episode_id

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """Record an observation, and wait for the policy's action.

        Raises:
            EpisodeClosedError: The episode is closed, or closed during the wait.
            ActionTimeoutError: ``action_timeout`` passed, and the episode is aborted.
        """
        driver = self._safe_external_env
        schema = driver.schema
        try:
            observations = {episode_id: schema.observations(observation)}
        except (InvalidStepError, TypeError):
            driver.lifecycle.keep_alive(episode_id)
            raise
        return schema.for_driver(driver.lifecycle.ask(observations)[episode_id])

    def get_actions(self, observations: Mapping[str, Any]) -> dict[str, Any]:
        """As ``get_action`` for many episodes, which share one forward pass. Takes all or none.

        An episode that closes during the wait is left out, and looking it up raises ``EpisodeClosedError``.
        """
        driver = self._safe_external_env
        schema = driver.schema
        if not isinstance(observations, Mapping):
            raise refusal("observations", "a dict by episode id", observations, "Pass {episode_id: observation}.")
        converted = {}
        for episode_id, observation in observations.items():
            try:
                converted[episode_id] = schema.observations(observation)
            except InvalidStepError as error:
                for each in observations:
                    driver.lifecycle.keep_alive(each)
                raise InvalidStepError(f"Episode {episode_id!r}: {error}") from None
        actions: Actions = driver.lifecycle.ask(converted)
        for episode_id, by_agent in actions.items():
            actions[episode_id] = schema.for_driver(by_agent)
        return actions

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Record an observation and the action that the driver chose itself, on the env's scale."""
        driver = self._safe_external_env
        schema = driver.schema
        driver.lifecycle.keep_alive(episode_id)
        driver.lifecycle.ask({episode_id: schema.observations(observation)}, schema.actions(action))

    def log_returns(self, episode_id: str, reward: float, info: Any = None) -> None:
        """Credit the last action. Until the next observation, rewards add up and infos are merged."""
        driver = self._safe_external_env
        schema = driver.schema
        try:
            rewards, infos = schema.rewards(reward), schema.infos(info)
        except InvalidStepError:
            driver.lifecycle.keep_alive(episode_id)
            raise
        driver.lifecycle.credit(episode_id, rewards, infos)

    def end_episode(self, episode_id: str, observation: Any, *, truncated: bool = False) -> None:
        """Close the episode and run ``on_episode_closed``.

        Args:
            observation: The last one; None repeats the one before.
            truncated: True if the task could have gone on, as at a time limit.
        """
        driver = self._safe_external_env
        driver.lifecycle.keep_alive(episode_id)
        truncated = flag(vars(driver.side_channel).pop("truncated", truncated), "truncated")
        driver.lifecycle.end(episode_id, driver.schema.last_observations(observation), truncated)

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
        if self._safe_external_env.start():
            job_exit.follow(self._safe_external_env)

    @CloseMethod
    def close(self) -> None:
        """Abort the open episodes, wake all blocked callers, and wait a few seconds for ``run()`` to unwind."""
        self._safe_external_env.close()

    def to_base_env(self, make_env: Any = None, num_envs: int = 1, *args: Any, **kwargs: Any) -> Any:
        """The env as RLlib's old API stack samples it."""
        if num_envs != 1:
            raise ValueError(
                f"An external env runs concurrent episodes itself, so RLlib cannot make {num_envs} copies of it "
                "in one worker. Set num_envs_per_worker (num_envs_per_env_runner on later Ray) to 1."
            )
        return ExternalBaseEnv(self._safe_external_env)

    @property
    def _episodes(self) -> Mapping[str, object]:
        """Upstream's private table, which its users test ids against."""
        return self._safe_external_env.lifecycle.open_ids

    @_episodes.setter
    def _episodes(self, value: object) -> None:
        if sys._getframe(1).f_globals.get("__name__") == versions.UpstreamEnv.__module__:
            raise not_initialised(self)
        raise AttributeError("`_episodes` is read-only. Close episodes with end_episode() or idle_timeout.")

    @property
    def _finished(self) -> Collection[str]:
        return self._safe_external_env.lifecycle.closed_ids

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise not_picklable(self)

    def __repr__(self) -> str:
        driver = vars(self).get(PRIVATE_NAME)
        if driver is None:
            return f"<{type(self).__name__} not initialised>"
        lifecycle = driver.lifecycle
        limit = "" if lifecycle.max_concurrent is None else f"/{lifecycle.max_concurrent}"
        state = "closed" if lifecycle.closed else f"{len(lifecycle.open_ids)}{limit} episodes open"
        return f"<{type(self).__name__} {state}>"

    __str__ = __repr__


def _hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _users_line() -> str:
    """The ``file:line`` that is starting an episode, past this package and any override."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_code.co_name == "start_episode"
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

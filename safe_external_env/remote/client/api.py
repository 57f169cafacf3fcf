"""The two ways to drive episodes for a server on another machine: an env of your own, or a client object."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import threading
import time
from collections.abc import Mapping
from ssl import SSLContext
from typing import Any, Callable, Literal

from ... import arguments
from ...core import messages
from ...core.reports import EpisodeReport, EpisodeStats
from ...env import SafeExternalEnv
from ...episode import AsyncEpisode, Episode
from ...errors import EpisodeClosedError, LinkError, UnsupportedError
from ...multi_agent_env import SafeExternalMultiAgentEnv
from ...parts import port_of
from ...port import Port
from ...values.space_codec import build, describe, same
from ..wire import Message
from .dialer import Dialer
from .link import DRAIN_WAIT, Link

_HURRIED_DRAIN = 1.0


def connect(
    env: Any,
    address: str,
    *,
    inference_mode: Literal["local", "remote"] = "local",
    token: str | None = None,
    ssl: SSLContext | None = None,
    link_timeout: float = 2.0,
    episodes: int | None = None,
) -> EpisodeStats:
    """Run the env's ``run()`` for the ``PolicyServer`` at ``address``, and close the env by every route.

    Args:
        inference_mode: ``"remote"`` asks the server for each action. ``"local"`` runs its policy here.
        link_timeout: Seconds of silence after which both ends abort the open episodes.
        episodes: Return when so many have closed. None goes on until ``run()`` returns.

    Raises:
        LinkError: The server refused the connection, or has other spaces than the env.
        Exception: Whatever ``run()`` raised.
    """
    port, dialer = port_of(env), Dialer(address, token, ssl, link_timeout)
    local, episodes = _is_local(inference_mode), arguments.limit(episodes, "episodes")
    if env.ident is not None or port.stats().started:
        raise UnsupportedError("The env has been started, and the server knows nothing of that. Leave it to connect().")
    link = Link(dialer, port, lambda welcome: _fitting(port, welcome), local=local, episodes=episodes)

    def serve() -> None:
        link.attached.result()
        port.begin()
        link.finished.wait()
        if link.failure is not None:
            raise link.failure

    patience = _HURRIED_DRAIN
    try:
        port.run_to_end(serve)
        patience = DRAIN_WAIT
    finally:
        link.close(patience)
    return port.stats()


class PolicyClient:
    """RLlib's client, for a ``PolicyServer``. It connects in the background, and any thread may call it.

    Its methods are those of ``SafeExternalEnv``, or of the multi-agent class if the server is one.

    Args:
        update_interval: None or 0 keeps the weights until ``update_policy_weights``. Otherwise each version is
            taken as it comes.
        session: Not used.
        on_episode_closed: Makes the device safe. It is given the ``EpisodeReport`` of each episode, once.
    """

    def __init__(
        self,
        address: str,
        inference_mode: Literal["local", "remote"] = "local",
        update_interval: float | None = 10.0,
        session: object = None,
        *,
        token: str | None = None,
        ssl: SSLContext | None = None,
        link_timeout: float = 2.0,
        on_episode_closed: Callable[[EpisodeReport], object] | None = None,
    ) -> None:
        dialer, local = Dialer(address, token, ssl, link_timeout), _is_local(inference_mode)
        follow = bool(arguments.seconds(update_interval, "update_interval", may_be_zero=True))
        if on_episode_closed is not None and not callable(on_episode_closed):
            raise TypeError(f"on_episode_closed must be a function of a report, but it is {on_episode_closed!r}.")
        self.address = address
        self.__hook, self.__name, self.__keeper = on_episode_closed, dialer.name, threading.current_thread()
        self.__env: Any = None  # Built when the server has told its spaces.
        self.__link = Link(dialer, None, self.__accept, local=local, follow=follow)
        atexit.register(self.__close, _HURRIED_DRAIN)  # RLlib's client has no close(), so ported code calls none.

    def episode(
        self,
        episode_id: str | None = None,
        training_enabled: bool = True,
        *,
        timeout: float | None = None,
        explore: bool = True,
    ) -> _ClientEpisode:
        """An episode for a ``with`` or ``async with`` block, which starts it and cannot leave it open."""

        def make(timeout: float | None) -> Episode:
            return self.__env.episode(episode_id, training_enabled, timeout=timeout, explore=explore)  # type: ignore[no-any-return]

        timeout = arguments.seconds(timeout, "timeout", may_be_zero=True)
        return _ClientEpisode(self.__link.attached, self.__wait_for_env, make, timeout)

    def start_episode(
        self,
        episode_id: str | None = None,
        training_enabled: bool = True,
        *,
        timeout: float | None = None,
        explore: bool = True,
    ) -> str:
        """Open an episode, and return its id. Waits for the server and for a slot, up to ``timeout``.

        Raises:
            LinkError: The server refused the connection, or could not be reached in time.
        """
        timeout = self.__wait_for_env(arguments.seconds(timeout, "timeout", may_be_zero=True))
        return self.__env.start_episode(episode_id, training_enabled, timeout=timeout, explore=explore)  # type: ignore[no-any-return]

    def get_action(
        self, episode_id: Any, observation: Any, *, timeout: float | None = None, fallback: Any = None
    ) -> Any:
        """With a list of ids, ``observation`` and the result are dicts by id."""
        if not isinstance(episode_id, (list, tuple)):
            return self.__env_of(episode_id).get_action(episode_id, observation, timeout=timeout, fallback=fallback)
        if timeout is not None or fallback is not None:
            raise TypeError("timeout and fallback are for one episode. Pass its id, and not a list.")
        return self.get_actions({each: observation[each] for each in episode_id})

    def get_actions(self, observations: Mapping[str, Any]) -> dict[str, Any]:
        return self.__env_of(list(observations)).get_actions(observations)  # type: ignore[no-any-return]

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        self.__env_of(episode_id).log_action(episode_id, observation, action)

    def log_applied(self, episode_id: str, action: Any) -> None:
        self.__env_of(episode_id).log_applied(episode_id, action)

    def log_returns(
        self, episode_id: str, reward: Any, info: Any = None, multiagent_done_dict: Any = None, **flags: Any
    ) -> None:
        if multiagent_done_dict is not None:
            flags["multiagent_done_dict"] = multiagent_done_dict
        self.__env_of(episode_id).log_returns(episode_id, reward, info, **flags)

    def end_episode(self, episode_id: str, observation: Any, *, truncated: bool = False) -> None:
        self.__env_of(episode_id).end_episode(episode_id, observation, truncated=truncated)

    def update_policy_weights(self) -> None:
        """Fetch the server's present weights, and return when they are in use."""
        self.__link.update_policy()

    def episode_stats(self) -> EpisodeStats:
        """The counts of this client's own episodes."""
        if self.__env is None:
            return EpisodeStats(*[0] * len(EpisodeStats.__dataclass_fields__))
        return self.__env.episode_stats()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Abort the open episodes, wait for their hooks, deliver the last steps, and hang up."""
        atexit.unregister(self.__close)
        self.__close(DRAIN_WAIT)

    def __enter__(self) -> PolicyClient:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __close(self, patience: float) -> None:
        env = self.__env
        try:
            if env is not None:
                env.close()
        finally:
            self.__link.close(patience if env else 0.0)
        if self.__env is not env:  # The first welcome came in between.
            self.__env.close()

    def __accept(self, welcome: Message) -> Port:
        if self.__env is None:
            spaces = [welcome[name] and build(welcome[name]) for name in ("action_space", "observation_space")]
            kind = SafeExternalMultiAgentEnv if welcome["multi_agent"] else SafeExternalEnv
            env = kind(spaces[0], spaces[1], idle_timeout=welcome["idle_timeout"])
            if self.__hook is not None:
                env.on_episode_closed = self.__hook  # type: ignore[assignment, method-assign]
            env._safe_external_env.supervisor.keeper = self.__keeper
            self.__env = env
        return _fitting(port_of(self.__env), welcome)

    def __wait_for_env(self, timeout: float | None, waited: float = 0.0) -> float | None:
        """Returns what is left of ``timeout``."""
        began = time.monotonic() - waited
        try:
            self.__link.attached.result(None if timeout is None else max(timeout - waited, 0.0))
        except concurrent.futures.TimeoutError:
            raise LinkError(
                f"The server at {self.__name} could not be reached in time: {self.__link.trouble}. See that the "
                "trainer runs, or pass a longer timeout."
            ) from None
        return None if timeout is None else max(timeout - (time.monotonic() - began), 0.0)

    def __env_of(self, episode_id: object) -> Any:
        if self.__env is None:
            raise EpisodeClosedError(messages.not_found(episode_id))
        return self.__env


class _ClientEpisode:
    """An ``Episode`` whose env may not exist until the block is entered."""

    def __init__(
        self,
        attached: concurrent.futures.Future[Port],
        wait_for_env: Callable[[float | None, float], float | None],
        make: Callable[[float | None], Episode],
        timeout: float | None,
    ) -> None:
        self._attached, self._wait_for_env, self._make, self._timeout = attached, wait_for_env, make, timeout

    def __enter__(self) -> Episode:
        self._episode = self._make(self._wait_for_env(self._timeout, 0.0))
        return self._episode.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._episode.__exit__(*error)

    async def __aenter__(self) -> AsyncEpisode:
        began = time.monotonic()
        while not self._attached.done() and (self._timeout is None or time.monotonic() - began < self._timeout):
            await asyncio.sleep(0.01)
        self._episode = self._make(self._wait_for_env(self._timeout, time.monotonic() - began))
        return await self._episode.__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        await self._episode.__aexit__(*error)


def _is_local(inference_mode: object) -> bool:
    if inference_mode not in ("local", "remote"):
        raise ValueError(f"inference_mode must be 'local' or 'remote', but it is {inference_mode!r}.")
    return inference_mode == "local"


def _fitting(port: Port, welcome: Message) -> Port:
    schema = port.schema
    if schema.multi_agent != welcome["multi_agent"]:
        own, needed = (
            ("several agents", "MultiAgentPolicyServer") if schema.multi_agent else ("one agent", "PolicyServer")
        )
        raise LinkError(f"The env has {own}, but the server does not. Give the trainer a {needed}.")
    for name, space in (("observation_space", schema.observation.space), ("action_space", schema.action.space)):
        if not same(describe(space), welcome[name]):
            raise LinkError(
                f"The env's {name} is {space}, but the server's is {welcome[name] and build(welcome[name])}. Give "
                "both the same."
            )
    if port.realtime and not welcome["realtime"]:
        raise UnsupportedError(
            "The env has realtime=True, but the server makes its clients wait for the learner. Give the "
            "PolicyServer realtime=True too."
        )
    return port

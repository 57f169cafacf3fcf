"""The two ways to drive episodes for a server on another machine: an env of your own, or a client object."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping
from functools import cached_property, partial
from ssl import SSLContext
from typing import Any, Callable, Literal

from ...core.clock import wait_for_event
from ...core.messages import not_found
from ...core.reports import EpisodeReport, EpisodeStats
from ...episode import AsyncEpisode, Episode
from ...errors import UnsupportedError
from ...process.shutdown import DRAIN_AT_EXIT
from ...samplers.interface import EnvHandle, handle_of, record_to
from ...values import arguments
from .. import tokens
from ..wire import Message
from .dialer import Dialer, DismissedError
from .link import DRAIN_WAIT, Link, LinkOptions
from .welcome import build_env


def connect(
    env: Any,
    address: str,
    *,
    inference_mode: Literal["local", "remote"] = "local",
    token: str | None = None,
    ssl: SSLContext | Literal[False] | None = None,
    link_timeout: float = 2.0,
    episodes: int | None = None,
    name: str | None = None,
    record: Any = None,
) -> EpisodeStats:
    """Run the env's ``run()`` for the ``PolicyServer`` at ``address``, and close the env whatever happens.

    It returns when ``run()`` does, or when a server with ``dismiss_clients`` closes. It first waits up to 10 s for
    the server to take the last steps, or 1 s after an error or a signal.

    When the connection breaks, the open episodes are aborted, with a ``LinkError`` as ``report.error``. Their calls
    raise an ``EpisodeClosedError`` that is also a ``ConnectionError``. No step is sent twice. Infos travel as plain
    data, so a tuple or a set arrives as a list, and an object of your own as its ``repr``.

    Args:
        inference_mode: ``"remote"`` asks the server for each action. ``"local"`` runs its policy here, which needs
            ONNX Runtime here and a snapshot there; otherwise the client warns, and asks the server. The driver then
            waits only if it gets 256 steps ahead of the learner, or 4,096 ahead of a ``realtime`` server. In both
            modes, a start takes a round trip.
        token: The server's. By default it is read from ``SAFE_EXTERNAL_ENV_TOKEN``. With a ``ws://`` address it also
            keys TLS, so that only a server that knows it can drive the env.
        ssl: False turns that TLS off, as the server's ``ssl=False`` does. For a ``wss://`` address, a context that
            trusts the server's certificate.
        link_timeout: Seconds of silence after which both ends abort the open episodes. Code that holds the GIL for so
            long makes this end silent.
        episodes: Also return when so many have closed.
        name: The rig's, in the server's status and log, in recordings, and for a pause.
        record: A folder, or a ``Recorder``, for every step of this env.

    Raises:
        LinkError: The server refused the connection, or has other spaces than the env.
        EnvClosedError: The env has been run before.
        Exception: Whatever ``run()`` raised.
    """
    handle = handle_of(env)
    dialer = Dialer(address, tokens.read(tokens.CLIENT) if token is None else token, ssl, link_timeout)
    options = LinkOptions(
        arguments.rig_name(name), _is_local(inference_mode), episodes=arguments.limit(episodes, "episodes")
    )
    handle.supervisor.refuse_if_closed()
    if env.ident is not None or handle.lifecycle.stats().started:
        raise UnsupportedError("The env has been started, and the server knows nothing of that. Leave it to connect().")
    record_to(env, record)
    link = Link(dialer, options, handle)

    def serve() -> None:
        handle.begin()
        wait_for_event(link.finished)
        if link.failure is not None and not isinstance(link.failure, DismissedError):
            raise link.failure

    patience = DRAIN_AT_EXIT  # After Ctrl-C or an error, nobody wants to wait long.
    try:
        handle.run_to_end(serve)
        patience = DRAIN_WAIT
    finally:
        link.hang_up(patience)
    return handle.lifecycle.stats()


class PolicyClient:
    """RLlib's client, for a ``PolicyServer``. It connects in the background, and any thread may call it.

    Its methods are those of ``SafeExternalEnv``, or of the multi-agent class if the server is one, and it takes its
    spaces and timeouts from the server. What ``connect`` says of the connection holds here too. If ``close`` is never
    called, it closes when nothing refers to it any more, or when the program ends.

    Unlike RLlib's client, it uses no proxy variable such as ``HTTP_PROXY``, and raises no error of ``requests``. Catch
    Python's own ``ConnectionError``, and not the class of that name in ``requests``.

    Args:
        update_interval: None, False or 0 keeps the weights until ``update_policy_weights`` or a new connection.
            Otherwise each version is taken as it comes.
        session: Not used.
        token: The server's. Unlike ``connect``, it reads no variable, which may be meant for another server.
        ssl: As for ``connect``, and so is ``link_timeout``.
        on_episode_closed: Makes the device safe. It is given the ``EpisodeReport`` of each episode, once.
        name: The rig's, in the server's status and log, in recordings, and for a pause.
        record: A folder, or a ``Recorder``, for every step of this client.
        max_aborts: After so many episodes in a row were aborted or reaped, it pauses itself until ``resume``.
    """

    def __init__(
        self,
        address: str,
        inference_mode: Literal["local", "remote"] = "local",
        update_interval: float | None = 10.0,
        session: object = None,
        *,
        token: str | None = None,
        ssl: SSLContext | Literal[False] | None = None,
        link_timeout: float = 2.0,
        on_episode_closed: Callable[[EpisodeReport], object] | None = None,
        name: str | None = None,
        record: Any = None,
        max_aborts: int | None = None,
    ) -> None:
        max_aborts = arguments.limit(max_aborts, "max_aborts")
        dialer = Dialer(address, token, ssl, link_timeout)
        options = LinkOptions(arguments.rig_name(name), _is_local(inference_mode), _follows(update_interval))
        if on_episode_closed is not None and not callable(on_episode_closed):
            raise TypeError(f"on_episode_closed must be a function of a report, but it is {on_episode_closed!r}.")
        if record is not None:  # There is no env until the server has told its spaces, but a bad folder raises here.
            from ... import recording

            record = recording.prepare(record)
        self.address = address
        self.__local = options.local
        self.__update_interval = update_interval
        self.__session = session
        # The link must not refer to this object, or its thread would keep a client alive that the program has dropped.
        self.__link = Link(dialer, options, partial(_build_client_env, on_episode_closed, record, max_aborts))
        weakref.finalize(self, self.__link.hang_up_later).atexit = False

    # RLlib's client has these attributes. They are not set in the constructor, nor plain properties, since a subclass
    # may use the same names for things of its own.

    @cached_property
    def local(self) -> bool:
        return self.__local

    @cached_property
    def update_interval(self) -> float | None:
        return self.__update_interval

    @cached_property
    def session(self) -> object:
        return self.__session

    @cached_property
    def env(self) -> Any:
        raise AttributeError(
            "This PolicyClient has no `env`. Call its own start_episode(), get_action() and the rest; or, to run an "
            "env class of yours, use connect(env, address)."
        )

    @cached_property
    def rollout_worker(self) -> Any:
        raise AttributeError(
            "This PolicyClient has no `rollout_worker`, since it runs the policy without Ray. To fetch weights, call "
            "update_policy_weights(). To get the policy itself, use export_policy() in the trainer and load_policy()."
        )

    def episode(
        self,
        episode_id: str | None = None,
        training_enabled: bool = True,
        *,
        timeout: float | None = None,
        explore: bool = True,
        stop: Callable[[], object] | None = None,
    ) -> ClientEpisodeBlock:
        """An episode for a ``with`` or ``async with`` block, which starts it and cannot leave it open.

        Args:
            stop: Switches the device off, as for ``SafeExternalEnv.episode``. It must be safe to repeat.
        """
        stop = arguments.stop_function(stop)

        def make(time_left: float | None) -> Episode:
            # Through ``self``, so that the block keeps the client alive.
            episode: Episode = self.__env_of(episode_id).episode(
                episode_id, training_enabled, timeout=time_left, explore=explore, stop=stop
            )
            return episode

        return ClientEpisodeBlock(self.__link, make, arguments.seconds(timeout, "timeout", may_be_zero=True))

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
            LinkError: The server refused the connection, dismissed its clients, or could not be reached in time.
        """
        timeout = arguments.seconds(timeout, "timeout", may_be_zero=True)
        began = time.monotonic()
        env = self.__link.wait_until_ready(timeout).env
        started: str = env.start_episode(
            episode_id, training_enabled, timeout=_time_left(timeout, began), explore=explore
        )
        return started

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

    def resume(self) -> None:
        """End the pause that ``max_aborts`` caused. Only the server can end one that it gave."""
        if self.__link.handle is not None:
            self.__link.handle.env.resume()

    def episode_stats(self) -> EpisodeStats:
        """The counts of this client's own episodes."""
        handle = self.__link.handle
        if handle is None:
            return EpisodeStats(
                started=0, open=0, ended=0, aborted=0, reaped=0, evicted=0, rejected=0, waiting=0, unread_steps=0
            )
        return handle.lifecycle.stats()

    def close(self) -> None:
        """Abort the open episodes, wait for their hooks, deliver the last steps, and hang up.

        On the loop of an async hook it returns at once, and all that happens in the background.
        """
        self.__link.hang_up(DRAIN_WAIT)

    def __enter__(self) -> PolicyClient:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __env_of(self, episode_id: object) -> Any:
        self.__link.refuse_if_forked()
        if self.__link.handle is None:
            raise not_found(episode_id)
        return self.__link.handle.env


class ClientEpisodeBlock:
    """What ``PolicyClient.episode`` returns. On entry it waits for the server, without which there is no env.

    Args:
        make: Given what is left of ``timeout``, returns the env's own ``Episode``.
    """

    def __init__(self, link: Link, make: Callable[[float | None], Episode], timeout: float | None) -> None:
        self._link = link
        self._make = make
        self._timeout = timeout

    def __enter__(self) -> Episode:
        began = time.monotonic()
        self._link.wait_until_ready(self._timeout)
        self._episode = self._make(_time_left(self._timeout, began))
        return self._episode.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._episode.__exit__(*error)

    async def __aenter__(self) -> AsyncEpisode:
        began = time.monotonic()
        await self._link.await_ready(self._timeout)
        self._episode = self._make(_time_left(self._timeout, began))
        return await self._episode.__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        await self._episode.__aexit__(*error)


def _build_client_env(
    hook: Callable[[EpisodeReport], object] | None, record: object, max_aborts: int | None, welcome: Message
) -> EnvHandle:
    env = build_env(welcome, max_aborts)
    if hook is not None:
        env.on_episode_closed = hook  # type: ignore[assignment, method-assign]
    record_to(env, record)
    handle = handle_of(env)
    handle.supervisor.owner_thread = None  # It stays open while any non-daemon thread lives: any may be its driver.
    return handle


def _is_local(inference_mode: object) -> bool:
    if inference_mode not in ("local", "remote"):
        raise ValueError(f"inference_mode must be 'local' or 'remote', but it is {inference_mode!r}.")
    return inference_mode == "local"


def _follows(update_interval: object) -> bool:
    if isinstance(update_interval, bool):  # RLlib's client takes False for None.
        return update_interval
    return bool(arguments.seconds(update_interval, "update_interval", may_be_zero=True))


def _time_left(timeout: float | None, began: float) -> float | None:
    return None if timeout is None else max(timeout - (time.monotonic() - began), 0.0)

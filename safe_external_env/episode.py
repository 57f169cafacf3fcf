"""The context manager over ``start_episode`` and ``end_episode``."""

from __future__ import annotations

import os
import sys
from types import FrameType, TracebackType
from typing import Any, Callable

from .core import overrides
from .core.episode_state import EpisodeState
from .samplers.interface import EnvHandle

_PACKAGE = os.path.dirname(__file__) + os.sep


class Episode:
    """One episode, which is closed when its ``with`` block is left by any route.

    Made by ``SafeExternalEnv.episode()``. Each method calls the env's method of the same purpose, so a
    subclass's overrides apply. They need not know ``timeout``, ``fallback``, ``explore`` or ``truncated``.
    ``async with`` gives an ``AsyncEpisode``.
    """

    def __init__(
        self,
        handle: EnvHandle,
        episode_id: str | None,
        training_enabled: bool,
        timeout: float | None,
        explore: bool,
        stop: Callable[[], object] | None,
    ):
        self._start_requests = handle.start_requests
        self._stop = stop
        self._started_at: str | None = None
        self._lifecycle = handle.lifecycle
        self._env = handle.env
        self._arguments = (episode_id, training_enabled)
        # Defaults are left out, or they would replace a value that an override passes to super().
        self._options = _given(timeout=timeout)
        if explore is not True:
            self._options["explore"] = explore
        self._state: EpisodeState | None = None
        self._id: str | None = None

    @property
    def id(self) -> str:
        if self._id is None:
            raise TypeError("An episode starts in its `with` block: write `with env.episode() as episode:`.")
        return self._id

    def get_action(self, observation: Any, *, timeout: float | None = None, fallback: Any = None) -> Any:
        if timeout is None and fallback is None:
            return self._env.get_action(self.id, observation)
        options = _given(timeout=timeout, fallback=fallback)
        return overrides.call(self._env, self._state, "get_action", self.id, observation, **options)

    def log_action(self, observation: Any, action: Any) -> None:
        self._env.log_action(self.id, observation, action)

    def log_applied(self, action: Any) -> None:
        self._env.log_applied(self.id, action)

    def log_returns(self, reward: Any, info: Any = None, *done: Any, **flags: Any) -> None:
        """A multi-agent env also takes the done, terminated and truncated dicts of its ``log_returns``."""
        # An override may take no info, so none is passed unless there is one.
        optional = (info, *done) if done or info is not None else ()
        self._env.log_returns(self.id, reward, *optional, **flags)

    def end(self, observation: Any, *, truncated: bool = False) -> None:
        option = {} if truncated is False else {"truncated": truncated}
        overrides.call(self._env, self._state, "end_episode", self.id, observation, **option)

    def keep_alive(self) -> None:
        """Restart ``idle_timeout`` without a step, as during a long homing move."""
        self._lifecycle.keep_alive(self._state.episode_id if self._state else self.id)

    def __enter__(self) -> Episode:
        if self._state is not None:
            raise TypeError("An Episode serves one `with` block. Call env.episode() again for the next.")
        request = overrides.StartRequest(dict(self._options), self._started_at, self._stop)
        try:
            returned, self._state = self._start_requests.start(request, *self._arguments)
            self._id = self._state.episode_id if returned is None else returned
            self._lifecycle.enter_block(self._state, self._stop)
            return self
        except BaseException as error:
            for state in request.episodes:
                self._lifecycle.leave_block(state, error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self._state
        assert state is not None
        if self._lifecycle.leave_block(state, error) and error is None:
            self._lifecycle.notices.once(
                "no end",
                f"The `with` block at {state.started_at} was left without episode.end(), so the episode "
                "counts as aborted and is truncated. An agent that never sees a terminal step learns the "
                "wrong thing: call episode.end(observation), with truncated=True for a time limit.",
            )

    async def __aenter__(self) -> AsyncEpisode:
        self._started_at = users_line()  # A greenlet cannot see the frames that await it.
        episode = AsyncEpisode(self)
        await episode._call(self.__enter__)
        return episode

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, GeneratorExit) and self._state:  # A coroutine that is being destroyed may not await.
            self._lifecycle.leave_block_soon(self._state, error)
        else:
            await AsyncEpisode(self)._call(self.__exit__, kind, error, traceback)

    def __repr__(self) -> str:
        if self._state is None:
            return f"<Episode {self._id!r} not started>"
        report = self._state.report
        return f"<Episode {self._id!r} {report.outcome if report else 'open'}>"


class AsyncEpisode:
    """What ``async with env.episode()`` gives. No method blocks the loop, and cancelling the task aborts it.

    All its methods are awaited, except ``keep_alive``. The env's own, such as ``env.get_action``, do block the loop.
    A subclass's plain overrides are suspended where they call ``super()``, so they must hold no thread's lock there.
    If the loop freezes, ``idle_timeout`` and ``action_timeout`` still close the episode.
    """

    def __init__(self, episode: Episode) -> None:
        from .core import aio  # Only now, since it loads greenlet.

        self._episode = episode
        self._call = aio.call

    @property
    def id(self) -> str:
        return self._episode.id

    async def get_action(self, observation: Any, *, timeout: float | None = None, fallback: Any = None) -> Any:
        return await self._call(self._episode.get_action, observation, timeout=timeout, fallback=fallback)

    async def log_action(self, observation: Any, action: Any) -> None:
        await self._call(self._episode.log_action, observation, action)

    async def log_applied(self, action: Any) -> None:
        await self._call(self._episode.log_applied, action)

    async def log_returns(self, reward: Any, info: Any = None, *done: Any, **flags: Any) -> None:
        await self._call(self._episode.log_returns, reward, info, *done, **flags)

    async def end(self, observation: Any, *, truncated: bool = False) -> None:
        await self._call(self._episode.end, observation, truncated=truncated)

    def keep_alive(self) -> None:
        self._episode.keep_alive()

    def __repr__(self) -> str:
        return repr(self._episode)


def users_line() -> str:
    """The ``file:line`` that is starting an episode, past this package and any override."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_code.co_name == "start_episode"
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

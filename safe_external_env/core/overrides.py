"""Gets our extra arguments past a subclass's override that was written for upstream.

``episode.get_action(observation, timeout=0.01)`` must go through the user's ``get_action(self, episode_id,
observation)``, which neither takes a ``timeout`` nor passes one on, and may call ``super()`` on another thread. So the
argument is left on the episode, where our own method finds it. A start has no episode yet, and leaves a request.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Callable

from .episode_state import EpisodeState
from .lifecycle import Lifecycle
from .loop_hooks import running_loop


def call(env: object, episode: EpisodeState | None, name: str, *args: Any, **options: Any) -> Any:
    """Call the env's method. Each option goes to it if it has that parameter, and otherwise waits on ``episode``."""
    method = getattr(env, name)
    direct = _take_own(method, options)
    if not options or episode is None:
        return method(*args, **direct)
    try:
        episode.options[name] = options
        return method(*args, **direct)
    finally:
        if episode.options.get(name) is options:
            del episode.options[name]


def options_for(lifecycle: Lifecycle, episode_id: Any, name: str) -> Mapping[str, Any]:
    """The options that are on their way around the overrides of this method."""
    episode = open_episode(lifecycle, episode_id)
    return (episode.options.get(name) if episode else None) or {}


def open_episode(lifecycle: Lifecycle, episode_id: Any) -> EpisodeState | None:
    try:
        return lifecycle.open.get(episode_id)
    except TypeError:  # It has no hash. The call that follows says so.
        return None


@dataclass
class StartRequest:
    """What a caller of ``start_episode`` wants beyond upstream's two arguments.

    Attributes:
        options: ``timeout`` and ``explore``, if they were given.
        stop: The episode has it from the start, since an override may switch the device on after ``super()``.
        for_episode: Further arguments for its ``EpisodeState``.
        episodes: Each is added before its episode opens. If the caller learnt of the episode only from the result,
            Ctrl-C or an override that raised after ``super()`` would leave it open.
    """

    options: dict[str, Any] = field(default_factory=dict)
    started_at: str | None = None
    stop: Callable[[], object] | None = None
    for_episode: dict[str, Any] = field(default_factory=dict)
    episodes: list[EpisodeState] = field(default_factory=list)


class StartRequests:
    """The requests that are on their way through an env's ``start_episode``, by caller and by episode id."""

    def __init__(self, env: Any, lifecycle: Lifecycle) -> None:
        self._env = env
        self._lifecycle = lifecycle
        self._by_caller: dict[Hashable, StartRequest] = {}
        self._by_id: dict[Hashable, StartRequest] = {}

    def start(self, request: StartRequest, episode_id: Any, training_enabled: Any) -> tuple[Any, EpisodeState]:
        """Returns what ``start_episode`` did, which an override may have made up, and the episode that it opened."""
        method, caller = self._env.start_episode, _caller()
        direct = _take_own(method, request.options)
        outer, key = self._by_caller.get(caller), episode_id if hashable(episode_id) else None
        try:
            self._by_caller[caller] = request
            if key is not None:
                self._by_id.setdefault(key, request)
            returned = method(episode_id, training_enabled, **direct)
        finally:
            self._by_caller.pop(caller, None)
            if outer is not None:
                self._by_caller[caller] = outer
            if self._by_id.get(key) is request:
                del self._by_id[key]
        opened = [episode for episode in request.episodes if episode.opened_at is not None]
        if not opened:
            return returned, self._adopt(request, returned)
        # An override may have started several.
        return returned, next((episode for episode in opened if episode.episode_id == returned), opened[-1])

    def find(self, episode_id: Hashable) -> StartRequest:
        """For our own ``start_episode``. A call that came with no request gets an empty one."""
        return self._by_caller.get(_caller()) or self._by_id.get(episode_id) or StartRequest()

    def _adopt(self, request: StartRequest, returned: Any) -> EpisodeState:
        """The override has called ``super()`` on another thread, and with no id by which to find the request."""
        method = f"{type(self._env).__name__}.start_episode"
        if not hashable(returned) or (
            returned not in self._lifecycle.open and returned not in self._lifecycle.history.closed
        ):
            raise TypeError(f"{method} must call super().start_episode.")
        with self._lifecycle.lock:
            episode = self._lifecycle.renew(returned)
            request.episodes.append(episode)
        if request.options or request.for_episode:
            lost = " and ".join(request.options) or "the client's settings"
            raise TypeError(
                f"{method} calls super().start_episode on another thread and with no episode id, so {lost} cannot "
                "reach it. Give the episode an id and pass that on, or call super() on the caller's thread."
            )
        return episode


def hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _caller() -> Hashable:
    """The thread would not do alone, since tasks share one."""
    return threading.get_ident(), asyncio.current_task() if running_loop() else None


def _take_own(method: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the options for which ``method`` has a parameter."""
    code = getattr(inspect.unwrap(method), "__code__", None) if options else None
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return {name: options.pop(name) for name in options.keys() & parameters}

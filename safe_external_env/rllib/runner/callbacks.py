"""The episode callbacks that the user has really defined, so that the others cost nothing."""

from __future__ import annotations

from typing import Any, Callable

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from .builders import EpisodeBuilder


class EpisodeCallback:
    """One of ``on_episode_created``, ``_start``, ``_step`` and ``_end``. False if nobody listens."""

    def __init__(
        self, name: str, config: AlgorithmConfig, objects: list[RLlibCallback], arguments: Callable[[], dict[str, Any]]
    ) -> None:
        """``arguments`` gives those that are the runner's: itself, its env, its module and its metrics."""
        self._arguments = arguments
        self._listeners: list[Callable[..., object]] = []
        for callbacks in objects:
            method = getattr(callbacks, name)
            if getattr(method, "__func__", None) is not getattr(RLlibCallback, name):  # RLlib's own does nothing.
                self._listeners.append(method)
        self._listeners += force_list(getattr(config, f"callbacks_{name}"))

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def __call__(self, builder: EpisodeBuilder, **extra: Any) -> None:
        for listener in self._listeners:
            listener(episode=builder.episode, env_index=builder.index, **self._arguments(), **extra)

"""The episode callbacks that the user has really defined, so that the others cost nothing."""

from __future__ import annotations

from typing import Any, Callable

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from .builders import EpisodeBuilder


class EpisodeCallback:
    """One of ``on_episode_created``, ``_start``, ``_step`` and ``_end``. False if nobody listens."""

    def __init__(self, runner: Any, name: str) -> None:
        self._runner = runner
        self._listeners: list[Callable[..., object]] = []
        for callbacks in runner._callbacks:
            method = getattr(callbacks, name)
            if getattr(method, "__func__", None) is not getattr(RLlibCallback, name):  # RLlib's own does nothing.
                self._listeners.append(method)
        self._listeners += force_list(getattr(runner.config, f"callbacks_{name}"))

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def __call__(self, builder: EpisodeBuilder, **extra: Any) -> None:
        runner = self._runner
        for listener in self._listeners:
            listener(
                episode=builder.episode,
                env_runner=runner,
                metrics_logger=runner.metrics,
                env=runner.env,
                rl_module=runner.module,
                env_index=builder.index,
                **extra,
            )

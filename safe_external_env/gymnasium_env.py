"""The env as a ``gymnasium.Env``, for RLlib's stock runner and any other Gymnasium trainer.

This class works out who is calling, and why. ``samplers/gymnasium_sampler.py`` does the stepping.
"""

from __future__ import annotations

import sys
from typing import Any

import gymnasium

from .compat.subclassing import is_ordinary_env_too, own_attribute, own_method_refusal
from .core.capabilities import Capabilities, Feature
from .rllib import callers, versions
from .rllib.first_steps import FirstStepWatch
from .samplers.gymnasium_sampler import GymnasiumSampler
from .samplers.interface import EnvHandle
from .values.spaces import from_zero, has_offset

_NAME = "A Gymnasium trainer"


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """``reset`` and ``step`` are the trainer's to call, never the driver's."""

    _safe_external_env: EnvHandle
    # Ray 2.2 to 2.9 would otherwise check the env by sending a random action to the motor.
    _skip_env_checking = True

    @property
    def spec(self) -> Any:
        return vars(self).get("spec")

    @spec.setter
    def spec(self, spec: Any) -> None:
        vars(self)["spec"] = spec
        made = callers.made_by_gymnasium(sys._getframe(1))
        if made is None:
            return
        is_wrapped, on_made = callers.without_checkers(made) is not self, callers.ON_MADE.get()
        will_be_stepped = on_made is None or on_made(self, spec.id, is_wrapped)
        if will_be_stepped and not (is_wrapped and is_ordinary_env_too(self)):
            _check_can_serve(self._safe_external_env)  # Now, while the algorithm is built.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the first observation of the driver's next episode.

        An episode that has had an action is aborted. ``seed`` seeds ``np_random``, for the driver to use.
        """
        super().reset(seed=seed)
        probe = callers.is_probing_reset(sys._getframe(1))
        if probe or own_attribute(type(self), "reset"):  # Or a subclass's own reset, calling up to seed.
            return None, {}
        handle = self._safe_external_env
        if handle.sampler is None:
            handle.sampler = _RayAwareSampler(handle)
        return handle.sampler.reset()  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Give the driver ``action``, and wait for its next observation.

        If the episode had closed before the action came, the step is truncated, and its info has
        ``"action_applied": False``. Ctrl-C here aborts the episode, and RLlib's own runner then fails an assertion
        until you call its ``sample(force_reset=True)``.
        """
        handle = self._safe_external_env
        sampler = handle.sampler
        if sampler is None or sampler.waiting is None:
            raise gymnasium.error.ResetNeeded("No episode is waiting for an action. Call reset() first.")
        if sampler.has_offset:
            with handle.serving():
                if callers.action_counts_from_zero(self, sys._getframe(1)):
                    action = from_zero(action, self.action_space)
        return sampler.step(action)  # type: ignore[no-any-return]


def _capabilities() -> Capabilities:
    others = (Feature.SEVERAL_AGENTS, Feature.CONCURRENT_EPISODES, Feature.UNTRAINED_EPISODES, Feature.LOGGED_ACTIONS)
    lacks = dict.fromkeys(Feature, versions.needs_runner)
    lacks.update(dict.fromkeys(others, versions.needs_another_sampler))
    return Capabilities(_NAME, lacks)


def _check_can_serve(handle: EnvHandle) -> None:
    env = handle.env
    _capabilities().check_env(handle.realtime, handle.schema.multi_agent)
    for name in ("reset", "step"):
        if name in vars(env) or own_attribute(type(env), name) is not None:
            raise own_method_refusal(env, name)
    if env.observation_space is None or env.action_space is None:
        raise versions.needs_another_sampler(f"{_NAME} needs the env's two spaces. Pass them")


class _RayAwareSampler(GymnasiumSampler):
    """Adds what depends on the installed Ray.

    Attributes:
        has_offset: The action space has a ``Discrete`` or ``MultiDiscrete`` that does not count from 0.
    """

    def __init__(self, handle: EnvHandle) -> None:
        _check_can_serve(handle)
        handle.attach(_capabilities())
        super().__init__(handle, versions.applied_is_not_trained_on(_NAME), versions.RUNNER_CHECKS_BOUNDS)
        self._first_step = FirstStepWatch()
        self.has_offset = has_offset(handle.env.action_space)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        try:
            return super().reset()
        except Exception as error:
            self._first_step.failed(error)
            raise

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = super().step(action)
        self._first_step.stepped()
        return result

"""Sampler 1: the env as a ``gymnasium.Env``, for RLlib's stock runner and any other Gymnasium trainer."""

from __future__ import annotations

import sys
from decimal import Decimal
from types import FrameType
from typing import Any

import gymnasium

from ..compat.subclassing import caller_module, own_attribute, own_method_refusal
from ..core.capabilities import Capabilities, Feature
from ..core.records import Step
from ..core.turns import SOLO
from ..parts import Parts
from ..port import Port
from ..rllib import versions
from ..rllib.undelivered import ACTION_APPLIED, never_delivered
from ..values.spaces import from_zero, zero_based

_NAME = "A Gymnasium trainer"
_INT64 = 2**63


class GymnasiumFace(gymnasium.Env[Any, Any]):
    """``reset`` and ``step`` are the trainer's to call, never the driver's."""

    _safe_external_env: Parts
    # Ray 2.2 to 2.9 would otherwise check the env by sending a random action to the motor.
    _skip_env_checking = True

    @property
    def spec(self) -> Any:
        return vars(self).get("spec")

    @spec.setter
    def spec(self, spec: Any) -> None:
        if caller_module().startswith("gymnasium."):  # ``gymnasium.make``: refuse while the config is built.
            _check_can_serve(self._safe_external_env.port)
        vars(self)["spec"] = spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the first observation of the driver's next episode.

        An episode that has had an action is aborted. ``seed`` seeds ``np_random``, for the driver to use.
        """
        super().reset(seed=seed)
        probe = caller_module() in (versions.API_PROBE, versions.SEED_PROBE)
        if probe or own_attribute(type(self), "reset"):  # Or a subclass's own reset, calling up to seed.
            return None, {}
        port = self._safe_external_env.port
        if port.sampler is None:
            port.sampler = _Stepper(port)
        return port.sampler.reset()  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Give the driver ``action``, and wait for its next observation."""
        face = self._safe_external_env.port.sampler
        if face is None or face.waiting is None:
            raise gymnasium.error.ResetNeeded("No episode is waiting for an action. Call reset() first.")
        if face.has_start and _counts_from_zero(self, sys._getframe(1)):
            action = from_zero(action, self.action_space)
        return face.step(action)  # type: ignore[no-any-return]


def _capabilities(port: Port) -> Capabilities:
    multi_agent = port.schema.multi_agent
    others = (Feature.SEVERAL_AGENTS, Feature.CONCURRENT_EPISODES, Feature.UNTRAINED_EPISODES, Feature.LOGGED_ACTIONS)
    lacks = dict.fromkeys(Feature, lambda problem: versions.needs_runner(problem, multi_agent))
    lacks.update(dict.fromkeys(others, lambda problem: versions.needs_another_sampler(problem, multi_agent)))
    return Capabilities(_NAME, lacks)


def _check_can_serve(port: Port) -> None:
    env = port.env
    port.check(_capabilities(port))
    for name in ("reset", "step"):
        if name in vars(env) or own_attribute(type(env), name) is not None:
            raise own_method_refusal(env, name)
    if env.observation_space is None or env.action_space is None:
        raise versions.needs_another_sampler(f"{_NAME} needs the env's two spaces. Pass them")


def _counts_from_zero(env: GymnasiumFace, frame: FrameType) -> bool:
    """Whether the action is from a policy of RLlib's, which gives 0 to n-1 whatever the start of the space.

    Every other trainer gives members of the space, and the value cannot tell the two apart. Nor can RLlib be shown
    another space than the driver's, since both read the one attribute.
    """
    while frame.f_back is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, gymnasium.Wrapper):
            if owner.action_space != env.action_space:
                return False  # The wrapper translates.
        elif not frame.f_globals.get("__name__", "").startswith(("gymnasium.", "multiprocessing.")):
            break
        frame = frame.f_back
    if not frame.f_globals.get("__name__", "").startswith("ray.rllib."):
        return str(getattr(env.spec, "id", "")).startswith("rllib-")  # A vector env's process that was not forked.
    while frame.f_back is not None and "random_actions" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return not frame.f_locals.get("random_actions")  # Those it draws from the space.


class _Stepper:
    """Follows the one episode that is stepping."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self.waiting: Step | None = None
        _check_can_serve(port)
        port.attach(_capabilities(port))
        self.has_start = zero_based(port.env.action_space) is not port.env.action_space

    def reset(self) -> tuple[Any, dict[str, Any]]:
        port = self._port
        port.begin()
        step, self.waiting = self.waiting, None
        if step is not None and not step.first:
            port.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        while step is None or not step.first or step.episode.report is not None:
            [step] = port.take(limit=1)
            if not step.first and not step.last:  # The trainer's last step() was interrupted.
                port.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        self.waiting = step
        return self._observation(step), _for_vector_envs(step.turns[SOLO].info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        port, answered = self._port, self.waiting
        assert answered is not None
        try:
            self.waiting = None
            port.answer([answered], [{SOLO: action}])
            [step] = port.take(limit=1)
        except BaseException as error:  # Such as Ctrl-C. Only reset() can follow, and it may be long in coming.
            port.abort([answered.episode], error)
            raise
        turn = step.turns[SOLO]
        info = _for_vector_envs(turn.info) if turn.info else {}
        if not step.last:
            self.waiting = step
        elif never_delivered(answered):
            info[ACTION_APPLIED] = False
        if step.applied is not None and not port.notices.said("applied"):
            port.notices.once("applied", versions.applied_is_not_trained_on(_NAME))
        return self._observation(step), turn.reward, turn.terminated, turn.truncated, info

    def _observation(self, step: Step) -> Any:
        observation = step.turns[SOLO].observation
        return self._port.schema.within_bounds(SOLO, observation) if versions.RUNNER_CHECKS_BOUNDS else observation


def _for_vector_envs(info: dict[Any, Any], within: tuple[int, ...] = ()) -> dict[str, Any]:
    """Gymnasium's vector envs walk into every dict, take string keys only, and put each ``int`` into an int64."""
    within, fit = (*within, id(info)), {}
    for key, value in info.items():
        if isinstance(value, dict):
            value = "..." if id(value) in within else _for_vector_envs(value, within)
        elif type(value) is int and not -_INT64 <= value < _INT64:
            value = Decimal(value)
        fit[str(key)] = value
    return fit

"""Sampler 1: the env as a ``gymnasium.Env``, for RLlib's stock runner and any other Gymnasium trainer."""

from __future__ import annotations

from typing import Any

import gymnasium

from ..compat.subclassing import caller_module, own_attribute, own_method_refusal
from ..core.ledger import SOLO
from ..core.records import Step
from ..core.terms import Feature, Terms
from ..parts import Parts
from ..port import Port
from ..rllib import versions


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
        return face.step(action)  # type: ignore[no-any-return]


def _terms(port: Port) -> Terms:
    multi_agent = port.schema.multi_agent
    others = (Feature.SEVERAL_AGENTS, Feature.CONCURRENT_EPISODES, Feature.UNTRAINED_EPISODES, Feature.LOGGED_ACTIONS)
    lacks = dict.fromkeys(Feature, lambda problem: versions.needs_runner(problem, multi_agent))
    lacks.update(dict.fromkeys(others, lambda problem: versions.needs_another_sampler(problem, multi_agent)))
    return Terms("A Gymnasium trainer", lacks)


def _check_can_serve(port: Port) -> None:
    env = port.env
    port.check(_terms(port))
    for name in ("reset", "step"):
        if name in vars(env) or own_attribute(type(env), name) is not None:
            raise own_method_refusal(env, name)
    if env.observation_space is None or env.action_space is None:
        raise versions.needs_another_sampler("A Gymnasium trainer needs the env's two spaces. Pass them")


class _Stepper:
    """Follows the one episode that is stepping."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self.waiting: Step | None = None
        _check_can_serve(port)
        port.attach(_terms(port))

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
        return self._observation(step), _info(step)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.waiting is not None
        answered, self.waiting = self.waiting, None
        self._port.answer([answered], [{SOLO: action}])
        [step] = self._port.take(limit=1)
        if not step.last:
            self.waiting = step
        turn = step.turns[SOLO]
        return self._observation(step), turn.reward, turn.terminated, turn.truncated, _info(step)

    def _observation(self, step: Step) -> Any:
        observation = step.turns[SOLO].observation
        return self._port.schema.within_bounds(SOLO, observation) if versions.RUNNER_CHECKS_BOUNDS else observation


def _info(step: Step) -> dict[str, Any]:
    # Gymnasium's vector envs take string keys only.
    return {str(key): value for key, value in step.turns[SOLO].info.items()}

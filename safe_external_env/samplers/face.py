"""Sampler 1: the env as a ``gymnasium.Env``, for RLlib's stock runner and any other Gymnasium trainer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium

from ..core.ledger import SOLO
from ..core.records import Record, Step
from ..errors import UnsupportedError
from ..process.driver import Driver
from ..rllib import versions
from ..subclassing import caller_module, own_attribute, own_method_refusal


class GymnasiumFace(gymnasium.Env[Any, Any]):
    """``reset`` and ``step`` are the trainer's to call, never the driver's."""

    _safe_external_env: Driver
    # Ray 2.2 to 2.9 would otherwise check the env by sending a random action to the motor.
    _skip_env_checking = True

    @property
    def spec(self) -> Any:
        return vars(self).get("spec")

    @spec.setter
    def spec(self, spec: Any) -> None:
        if caller_module().startswith("gymnasium."):  # ``gymnasium.make``: refuse while the config is built.
            _check_can_serve(self._safe_external_env)
        vars(self)["spec"] = spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the first observation of the driver's next episode.

        An episode that has had an action is aborted. ``seed`` seeds ``np_random``, for the driver to use.
        """
        super().reset(seed=seed)
        probe = caller_module() in (versions.API_PROBE, versions.SEED_PROBE)
        if probe or own_attribute(type(self), "reset"):  # Or a subclass's own reset, calling up to seed.
            return None, {}
        driver = self._safe_external_env
        if driver.face is None:
            driver.face = _Stepper(driver)
        return driver.face.reset()  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Give the driver ``action``, and wait for its next observation."""
        face = self._safe_external_env.face
        if face is None or face.waiting is None:
            raise gymnasium.error.ResetNeeded("No episode is waiting for an action. Call reset() first.")
        return face.step(action)  # type: ignore[no-any-return]


def _check_can_serve(driver: Driver) -> None:
    env = driver.env
    if driver.realtime:
        problem = "A Gymnasium trainer makes the driver wait for the learner. Drop realtime=True"
        raise versions.needs_runner(problem, driver.schema.multi_agent)
    if driver.schema.multi_agent:
        problem = f"{type(env).__name__} is multi-agent, and a Gymnasium trainer steps one agent. Use one"
        raise versions.needs_another_sampler(problem, multi_agent=True)
    for name in ("reset", "step"):
        if name in vars(env) or own_attribute(type(env), name) is not None:
            raise own_method_refusal(env, name)
    if env.observation_space is None or env.action_space is None:
        raise versions.needs_another_sampler("A Gymnasium trainer needs the env's two spaces. Pass them")


class _Stepper:
    """Follows the one episode that is stepping, and is the gate that keeps it to one."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._stepping: Record | None = None
        self.waiting: Step | None = None
        _check_can_serve(driver)
        try:
            driver.lifecycle.restrict(self)
        except UnsupportedError:
            driver.halt()  # The driver was started early, and must not be left blocked.
            driver.lifecycle.settle()
            raise

    def check_start(self, episode: Record) -> None:
        if not episode.training_enabled:
            problem = "A Gymnasium trainer trains on every episode. Drop training_enabled=False"
            raise versions.needs_another_sampler(problem)

    def check_step(self, episodes: Sequence[Record], logged: bool) -> None:
        if logged:
            raise versions.needs_another_sampler("A Gymnasium trainer chooses every action. Drop log_action")
        stepping = self._stepping
        for episode in episodes:
            if stepping is not None and stepping is not episode and stepping.report is None:
                raise versions.needs_another_sampler(
                    f"A Gymnasium trainer steps one episode at a time, but {episode.episode_id!r} asks for an "
                    f"action while {stepping.episode_id!r}, started at {stepping.started_at}, is open. "
                    "End that one first"
                )
            stepping = episode
        self._stepping = stepping

    def reset(self) -> tuple[Any, dict[str, Any]]:
        lifecycle = self._driver.lifecycle
        self._driver.begin_sampling()
        step, self.waiting = self.waiting, None
        if step is not None and not step.first:
            lifecycle.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        while step is None or not step.first or step.episode.report is not None:
            [step] = lifecycle.handoff.take(limit=1)
            if not step.first and not step.last:  # The trainer's last step() was interrupted.
                lifecycle.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        self.waiting = step
        return self._observation(step), _info(step)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.waiting is not None
        answered, self.waiting = self.waiting, None
        self._driver.answer([answered], [{SOLO: action}])
        [step] = self._driver.lifecycle.handoff.take(limit=1)
        if not step.last:
            self.waiting = step
        turn = step.turns[SOLO]
        return self._observation(step), turn.reward, turn.terminated, turn.truncated, _info(step)

    def _observation(self, step: Step) -> Any:
        observation = step.turns[SOLO].observation
        return self._driver.schema.within_bounds(SOLO, observation) if versions.RUNNER_CHECKS_BOUNDS else observation


def _info(step: Step) -> dict[str, Any]:
    # Gymnasium's vector envs take string keys only.
    return {str(key): value for key, value in step.turns[SOLO].info.items()}

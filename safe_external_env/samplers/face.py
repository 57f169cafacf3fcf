"""The env as a ``gymnasium.Env``, for RLlib's stock runner and any other Gymnasium trainer."""

from __future__ import annotations

import sys
from decimal import Decimal
from typing import Any

import gymnasium

from ..compat.subclassing import is_ordinary_env_too, own_attribute, own_method_refusal
from ..core.capabilities import Capabilities, Feature
from ..core.records import Step
from ..core.turns import SOLO
from ..parts import Parts
from ..port import Port
from ..rllib import callers, versions
from ..rllib.first_steps import FirstStepWatch
from ..rllib.pauses import PauseLog
from ..rllib.start_gate import StartGate
from ..rllib.undelivered import ACTION_APPLIED, never_delivered
from ..values.spaces import from_zero, zero_based

_NAME = "A Gymnasium trainer"
_INT64_LIMIT = 2**63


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
        vars(self)["spec"] = spec
        made = callers.made_by_gymnasium(sys._getframe(1))
        if made is None:
            return
        is_wrapped, on_made = callers.without_checkers(made) is not self, callers.ON_MADE.get()
        will_be_stepped = on_made is None or on_made(self, spec.id, is_wrapped)
        if will_be_stepped and not (is_wrapped and is_ordinary_env_too(self)):
            _check_can_serve(self._safe_external_env.port)  # Now, while the algorithm is built.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the first observation of the driver's next episode.

        An episode that has had an action is aborted. ``seed`` seeds ``np_random``, for the driver to use.
        """
        super().reset(seed=seed)
        probe = callers.is_probing_reset(sys._getframe(1))
        if probe or own_attribute(type(self), "reset"):  # Or a subclass's own reset, calling up to seed.
            return None, {}
        port = self._safe_external_env.port
        if port.sampler is None:
            port.sampler = _FaceSampler(port)
        return port.sampler.reset()  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Give the driver ``action``, and wait for its next observation."""
        port = self._safe_external_env.port
        sampler = port.sampler
        if sampler is None or sampler.waiting is None:
            raise gymnasium.error.ResetNeeded("No episode is waiting for an action. Call reset() first.")
        if sampler.has_start:
            with port.serving():
                if callers.action_counts_from_zero(self, sys._getframe(1)):
                    action = from_zero(action, self.action_space)
        return sampler.step(action)  # type: ignore[no-any-return]


def _capabilities() -> Capabilities:
    others = (Feature.SEVERAL_AGENTS, Feature.CONCURRENT_EPISODES, Feature.UNTRAINED_EPISODES, Feature.LOGGED_ACTIONS)
    lacks = dict.fromkeys(Feature, versions.needs_runner)
    lacks.update(dict.fromkeys(others, versions.needs_another_sampler))
    return Capabilities(_NAME, lacks)


def _check_can_serve(port: Port) -> None:
    env = port.env
    port.check(_capabilities())
    for name in ("reset", "step"):
        if name in vars(env) or own_attribute(type(env), name) is not None:
            raise own_method_refusal(env, name)
    if env.observation_space is None or env.action_space is None:
        raise versions.needs_another_sampler(f"{_NAME} needs the env's two spaces. Pass them")


class _FaceSampler:
    """Follows the one episode that is stepping.

    Attributes:
        waiting: The step whose observation the trainer has, and whose action it owes.
        has_start: The action space has a ``Discrete`` or ``MultiDiscrete`` that does not count from 0.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._pause_log = PauseLog(port)
        self.waiting: Step | None = None
        _check_can_serve(port)
        port.attach(_capabilities())
        self._first_step = FirstStepWatch()
        self._start_gate = StartGate(port)  # So an episode begins at reset(), as in any Gymnasium env.
        self._start_gate.set_wanted(True)
        self.has_start = zero_based(port.env.action_space) is not port.env.action_space

    def reset(self) -> tuple[Any, dict[str, Any]]:
        try:
            return self._reset()
        except Exception as error:
            self._first_step.failed(error)
            raise

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        port = self._port
        port.begin()
        self._start_gate.open()
        step, self.waiting = self.waiting, None
        if step is not None and not step.first:
            port.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        # Wait for the first step of an episode that is still open.
        while step is None or not step.first or step.episode.report is not None:
            self._start_gate.wants_more()
            [step] = self._pause_log.take(limit=1)
            self._start_gate.note([step])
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
        self._first_step.stepped()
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


def _for_vector_envs(info: dict[Any, Any], enclosing: tuple[int, ...] = ()) -> dict[str, Any]:
    """Gymnasium's vector envs walk into every dict, take string keys only, and put each ``int`` into an int64.

    ``enclosing`` has the ids of the dicts around this one, so that a dict that contains itself is cut off.
    """
    enclosing = (*enclosing, id(info))
    converted = {}
    for key, value in info.items():
        if isinstance(value, dict):
            value = "..." if id(value) in enclosing else _for_vector_envs(value, enclosing)
        elif type(value) is int and not -_INT64_LIMIT <= value < _INT64_LIMIT:
            value = Decimal(value)
        converted[str(key)] = value
    return converted

"""The sampler behind the env's ``reset`` and ``step``: each answers the driver's last call, and takes its next."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from ..core.episode_state import ACTION_APPLIED, Step
from ..core.turns import SOLO
from .interface import EnvHandle
from .pause_log import PauseLog
from .start_gate import StartGate

_INT64_LIMIT = 2**63


class GymnasiumSampler:
    """Follows the one episode that is stepping.

    Args:
        applied_warning: What to log when the driver first calls ``log_applied``.
        clip_observations: The trainer raises on an observation that is outside its Box.

    Attributes:
        waiting: The step whose observation the trainer has, and whose action it owes.
    """

    def __init__(self, handle: EnvHandle, applied_warning: str, clip_observations: bool) -> None:
        self._handle = handle
        self._applied_warning = applied_warning
        self._clip_observations = clip_observations
        self._pause_log = PauseLog(handle)
        self.waiting: Step | None = None
        self._start_gate = StartGate(handle)  # So an episode begins at reset(), as in any Gymnasium env.
        self._start_gate.set_wanted(True)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        handle = self._handle
        handle.begin()
        step, self.waiting = self.waiting, None
        if step is not None and not step.first:
            handle.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        # Wait for the first step of an episode that is still open.
        while step is None or not step.first or step.episode.report is not None:
            self._start_gate.wants_more()
            [step] = self._pause_log.take_steps(limit=1)
            if not step.first and not step.last:  # The trainer's last step() was interrupted.
                handle.abort([step.episode], None, "because the trainer called reset() in mid-episode")
        self.waiting = step
        return self._observation(step), _for_vector_envs(step.turns[SOLO].info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        handle, answered = self._handle, self.waiting
        assert answered is not None
        try:
            self.waiting = None
            handle.answer([answered], [{SOLO: action}])
            [step] = handle.take(limit=1)
        except BaseException as error:  # Such as Ctrl-C. Only reset() can follow, and it may be long in coming.
            handle.abort([answered.episode], error)
            raise
        turn = step.turns[SOLO]
        info = _for_vector_envs(turn.info) if turn.info else {}
        if not step.last:
            self.waiting = step
        elif answered.never_delivered:
            info[ACTION_APPLIED] = False
        if step.applied is not None:
            handle.notices.once("applied", self._applied_warning)
        return self._observation(step), turn.reward, turn.terminated, turn.truncated, info

    def _observation(self, step: Step) -> Any:
        observation = step.turns[SOLO].observation
        return self._handle.schema.within_bounds(SOLO, observation) if self._clip_observations else observation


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

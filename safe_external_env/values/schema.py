"""The arguments of a driver's call, checked and copied in the caller's thread."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.notices import Notices
from ..core.turns import EVERYONE, SOLO, AgentId
from ..errors import InvalidStepError
from . import spaces
from .converters import Converter, OnOvershoot, as_numbers, batch_converter, clip, converter, refusal
from .infos import InfoCopier

_LARGEST = 3.4e38  # RLlib trains on float32, in which a larger number is infinite.


class Field:
    """The converters for one kind of value, such as observations.

    Attributes:
        space: The env's, as it was given.
        table: The space of each agent, by id; None if all agents share ``space``.
    """

    def __init__(self, name: str, space: Any, table: Mapping[AgentId, Any] | None, on_overshoot: OnOvershoot) -> None:
        self.space = space
        self.table = table
        self._name = name
        self._shared: Converter | None = None  # For agents that are not in the table.
        if table is None or spaces.kind(space):  # A plain dict of spaces has none for them.
            self._shared = converter(space, name, on_overshoot)
        self._own = {
            agent_id: converter(own, f"{name} of agent {agent_id!r}", on_overshoot)
            for agent_id, own in (table or {}).items()
        }

    def converter(self, agent_id: AgentId) -> Converter:
        convert = self._own.get(agent_id, self._shared)
        if convert is None:
            raise InvalidStepError(
                f"Bad {self._name}: agent {agent_id!r} has no space; the agents are {list(self._own)}. Add it "
                "to the dict of spaces, or pass one space for all agents."
            )
        return convert

    def space_of(self, agent_id: AgentId) -> Any:
        return self.table.get(agent_id, self.space) if self.table else self.space

    def convert(self, values: Any) -> dict[AgentId, Any]:
        converted = {}
        for agent_id, value in _by_agent(values, self._name).items():
            if agent_id == EVERYONE:
                raise InvalidStepError(f"Bad {self._name}: {EVERYONE!r} is not an agent. Leave it out.")
            convert = self.converter(agent_id)
            try:
                converted[agent_id] = convert(value)
            except InvalidStepError as error:
                if agent_id in self._own:  # Its converter has named the agent already.
                    raise
                raise InvalidStepError(f"Agent {agent_id!r}: {error}") from None
        return converted


class Schema:
    """Turns the values of a single-agent call into the lifecycle's, which are by agent."""

    multi_agent = False

    def __init__(self, observation_space: Any, action_space: Any, notices: Notices) -> None:
        self._notices = notices
        self._info = InfoCopier(notices.once)
        self.overshot = False  # An observation has been outside its Box.
        observation_table = action_table = None
        if self.multi_agent:
            observation_table, action_table = spaces.by_agent(observation_space, action_space)
        self.observation = Field("observation", observation_space, observation_table, self._observation_overshoots)
        self.action = Field("action", action_space, action_table, self._action_overshoots)
        # No warning if the policy leaves the bounds: the config's normalize_actions and clip_actions decide that.
        self.policy_action = Field("action from the policy", action_space, action_table, lambda *_: None)
        if not self.multi_agent:
            self._observation, self._action = self.observation.converter(SOLO), self.action.converter(SOLO)
            self._policy_action = self.policy_action.converter(SOLO)
            self._observation_batch = batch_converter(observation_space)

    def observations(self, observation: Any) -> dict[AgentId, Any]:
        return {SOLO: self._observation(observation)}

    def observations_at_once(self, by_episode: Mapping[str, Any]) -> dict[str, dict[AgentId, Any]] | None:
        """As ``observations`` for each episode, but faster. None if they have to go through that one by one."""
        converted = None if self.multi_agent else self._observation_batch(by_episode.values())
        return None if converted is None else {key: {SOLO: own} for key, own in zip(by_episode, converted)}

    def last_observations(self, observation: Any) -> dict[AgentId, Any]:
        return {} if observation is None else self.observations(observation)

    def actions(self, action: Any) -> dict[AgentId, Any]:
        return {SOLO: self._action(action)}

    def policy_actions(self, actions: Mapping[AgentId, Any]) -> dict[AgentId, Any]:
        return {SOLO: self._policy_action(actions[SOLO])} if actions else {}

    def rewards(self, reward: Any) -> dict[AgentId, float]:
        return {SOLO: _reward(reward, "reward")}

    def infos(self, info: Any) -> dict[AgentId, dict[Any, Any]]:
        return {} if info is None else {SOLO: self._info(info)}

    def for_driver(self, actions: dict[AgentId, Any]) -> Any:
        """Values by agent, in the form in which the driver's calls take and return them."""
        return actions[SOLO]

    def within_bounds(self, agent_id: AgentId, observation: Any) -> Any:
        """For the parts of RLlib that raise on an observation outside its Box."""
        return clip(observation, self.observation.space_of(agent_id)) if self.overshot else observation

    def _observation_overshoots(self, name: str, value: Any, space: Any) -> None:
        self.overshot = True
        self._overshoots(name, value, space, "It is clipped only where RLlib would raise")

    def _action_overshoots(self, name: str, value: Any, space: Any) -> None:
        self._overshoots(name, value, space, "It is stored as it is")

    def _overshoots(self, name: str, value: Any, space: Any, consequence: str) -> None:
        if not self._notices.said(name):
            shown = np.array2string(value, threshold=8)
            self._notices.once(name, f"The {name} {shown} is outside {space}. {consequence}. Widen the bounds.")


class MultiAgentSchema(Schema):
    """The same for a multi-agent call, whose values are dicts by agent id."""

    multi_agent = True

    def observations(self, observation: Any) -> dict[AgentId, Any]:
        return self.observation.convert(observation)

    def last_observations(self, observation: Any) -> dict[AgentId, Any]:
        given = {} if observation is None else _by_agent(observation, "observation")
        return self.observations({agent_id: value for agent_id, value in given.items() if value is not None})

    def actions(self, action: Any) -> dict[AgentId, Any]:
        return self.action.convert(action)

    def policy_actions(self, actions: Mapping[AgentId, Any]) -> dict[AgentId, Any]:
        return {agent_id: self.policy_action.converter(agent_id)(action) for agent_id, action in actions.items()}

    def rewards(self, reward: Any) -> dict[AgentId, float]:
        if EVERYONE in _by_agent(reward, "reward"):
            raise InvalidStepError(f"Bad reward: {EVERYONE!r} is not an agent. Give each agent its reward.")
        return {agent_id: _reward(r, f"reward of agent {agent_id!r}") for agent_id, r in reward.items()}

    def infos(self, info: Any) -> dict[AgentId, dict[Any, Any]]:
        if not isinstance(info, Mapping) and not self._info(info):  # None, or an empty list or string.
            return {}
        return {agent_id: self._info(own) for agent_id, own in _by_agent(info, "info").items()}

    def for_driver(self, actions: dict[AgentId, Any]) -> Any:
        return actions


def endings(done: Any, terminated: Any, truncated: Any) -> dict[AgentId, bool]:
    """The agents that finish: True if terminated, False if truncated. A bare done is terminated."""
    flagged = {}
    # Where an agent has several flags, the later in this order wins.
    for flags, name, ending in (
        (done, "done", True),
        (truncated, "truncated", False),
        (terminated, "terminated", True),
    ):
        if flags is None:
            continue
        for agent_id, value in _by_agent(flags, f"{name} flags").items():
            if flag(value, f"{name} flag of agent {agent_id!r}"):
                flagged[agent_id] = ending
    return flagged


def flag(value: Any, name: str) -> bool:
    """Stricter than ``bool()``, which would take the text "False", or a dict of flags, for True."""
    if value is None or isinstance(value, (bool, np.bool_, numbers.Real)):
        return bool(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return bool(as_numbers(value, name).item())
    raise refusal(name, "True or False", value, "Pass one of those.")


def _by_agent(values: Any, name: str) -> Mapping[AgentId, Any]:
    if not isinstance(values, Mapping):
        raise refusal(name, "a dict by agent id", values, "A multi-agent env needs {agent_id: value, ...}.")
    return values


def _reward(value: Any, name: str) -> float:
    number = value if type(value) is float else _as_float(value, name)
    if not abs(number) <= _LARGEST:  # So written that NaN fails too.
        raise refusal(name, "one finite number", value, "Check how it is computed.")
    return number


def _as_float(value: Any, name: str) -> float:
    """NaN for what is not one number."""
    if not isinstance(value, (int, float, np.floating, np.integer)):
        array = as_numbers(value, name)
        if array.size != 1 or array.dtype.kind not in "biuf":
            return math.nan
        value = array.item()
    try:
        return float(value)
    except (OverflowError, TypeError):
        return math.nan

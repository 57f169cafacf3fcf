"""Checks a recorded episode against the algorithm, and picks the steps that can be learned from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from ...core.turns import AgentId
from ...policies import structure
from ...policies.scaling import Scaling
from ...recording import RecordedEpisode, RecordedSteps
from ...values.space_codec import same_space
from ...values.spaces import by_agent, kind, to_zero
from ..export.connectors import with_starts
from .trainee import Trainee


class Trajectory(NamedTuple):
    """One agent's steps in one episode, as a runner would hand them to its connectors."""

    agent_id: AgentId  # As the connectors know it. None with one agent.
    module_id: str
    observations: list[Any]  # One more than there are steps. So are the infos.
    infos: list[dict[Any, Any]]
    actions: list[Any]  # On the policy's scale.
    rewards: Any
    is_fallback: Any
    terminated: bool


def trajectories_of(episode: RecordedEpisode, trainee: Trainee) -> list[Trajectory]:
    """Empty for an episode that is not to be trained on. Raises ``ValueError`` for one that does not fit."""
    if trainee.multi_agent != (episode.agents is not None):
        recorded, trained = ("one agent", "several") if trainee.multi_agent else ("several agents", "one")
        raise ValueError(f"Episode {episode.id!r} has {recorded}, but the algorithm is for {trained}. {_REMEDY}")
    if not episode.training_enabled or episode.missing_steps:
        return []
    if episode.agents is None:
        found = [_trajectory(episode, episode, None, DEFAULT_MODULE_ID, trainee)]
    else:
        found = []
        stand_in = MultiAgentEpisode(id_=str(episode.id))  # A mapping may choose by the episode's id.
        for agent_id, steps in episode.agents.items():
            module_id = trainee.config.policy_mapping_fn(agent_id, stand_in)
            if module_id not in trainee.modules:
                raise ValueError(
                    f"The config maps agent {agent_id!r} to {module_id!r}, which is none of the algorithm's modules, "
                    f"{list(trainee.modules.keys())}. Mend its policy_mapping_fn."
                )
            if trainee.trains(module_id):
                found.append(_trajectory(episode, steps, agent_id, module_id, trainee))
    return [trajectory for trajectory in found if trajectory is not None]


_REMEDY = "Pass only the episodes that were recorded on this env."


def _trajectory(
    episode: RecordedEpisode, steps: RecordedSteps, agent_id: AgentId, module_id: str, trainee: Trainee
) -> Trajectory | None:
    if not len(steps):
        return None
    whose = f"Episode {episode.id!r}"
    recorded = [episode.observation_space, episode.action_space]
    known_as, shown = None, [trainee.observation_space, trainee.action_space]
    if trainee.multi_agent:
        whose = f"Agent {agent_id!r} of episode {episode.id!r}"
        # Where the env does not declare its agents, the runner keeps their spaces under the modules' ids.
        known_as = agent_id if agent_id in trainee.action_space.spaces else module_id
        if known_as not in trainee.action_space.spaces:
            raise ValueError(f"{whose} is none of the algorithm's, {list(trainee.action_space.spaces)}. {_REMEDY}")
        shown = [space[known_as] for space in shown]
        recorded = [_of_agent(*pair, agent_id) for pair in zip(recorded, by_agent(*recorded))]
    observation_space, action_space = map(with_starts, shown)
    observation_leaves = _checked(steps.observations, recorded[0], observation_space, "observation", whose)
    action_leaves = _checked(steps.actions, recorded[1], action_space, "action", whose)

    observations = _rows(observation_leaves, observation_space)
    actions = _rows(Scaling(trainee.scaling_mode, action_space).to_policy_scale(action_leaves), action_space)
    if len(actions) != len(steps) or len(observations) not in (len(steps), len(steps) + 1):
        raise ValueError(
            f"{whose} has {len(observations)} observations, {len(actions)} actions and {len(steps)} rewards. It "
            "needs one of each for each step, and may have one more observation."
        )
    if len(steps.infos) != len(steps) or len(steps.chosen_by) != len(steps):
        raise ValueError(f"{whose} needs an item in infos and in chosen_by for each of its {len(steps)} steps.")
    if not (np.abs(steps.rewards) <= np.finfo(np.float32).max).all():  # RLlib trains on float32.
        raise ValueError(f"{whose} has a reward that is NaN or infinite. Leave it out.")
    if shown[0] != observation_space:  # Our runners count categories from zero. RLlib's own leave them as they are.
        observations = [to_zero(observation, observation_space) for observation in observations]
    if steps.terminated and len(observations) == len(steps):
        observations.append(observations[-1])  # RLlib needs one after the end, and gives it no value.
    count = len(observations) - 1  # A last action that no observation followed is left out.
    if not count:
        return None
    infos = [dict(info) for info in (steps.initial_info, *steps.infos[:count])]
    is_fallback = steps.chosen_by[:count] == "fallback"
    return Trajectory(
        known_as, module_id, observations, infos, actions[:count], steps.rewards[:count], is_fallback, steps.terminated
    )


def _of_agent(space: Any, table: Mapping[Any, Any] | None, agent_id: AgentId) -> Any:
    return space if table is None else table.get(agent_id)


def _checked(values: Any, recorded: Any, space: Any, name: str, whose: str) -> list[Any]:
    """The leaves of ``values``, with time first. An episode that was built by hand has no ``recorded`` space."""
    if recorded is not None and not same_space(space, recorded):
        raise ValueError(f"{whose} has the {name} space {recorded}, but the algorithm's is {space}. {_REMEDY}")
    misfit = ValueError(f"{whose} has {name}s that are not in the algorithm's {name} space, {space}. {_REMEDY}")
    parts = structure.leaves(space)
    try:
        given = structure.splitter(space)(values)
        leaves = [np.asarray(leaf, part.dtype) for leaf, part in zip(given, parts)]
    except (LookupError, TypeError, ValueError) as error:
        raise misfit from error
    for leaf, original, part in zip(leaves, given, parts):
        if leaf.dtype.kind != "f" and not np.array_equal(leaf, original):  # As when 0.7 has become category 0.
            raise misfit
        if leaf.ndim == 0 or leaf.shape != (len(leaves[0]), *part.shape) or not np.isfinite(leaf).all():
            raise misfit
        if kind(part) in ("Discrete", "MultiDiscrete"):
            category = to_zero(leaf, part)
            if np.any(category < 0) or np.any(category >= structure.categories(part)):
                raise misfit
    return leaves


def _rows(leaves: list[Any], space: Any) -> list[Any]:
    return list(map(structure.joiner(space), zip(*leaves)))

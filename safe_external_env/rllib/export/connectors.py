"""Reads RLlib's connectors into a snapshot's stages and scaling, and names any that it cannot."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import tree
from gymnasium import spaces
from ray.rllib.connectors import env_to_module as to_module
from ray.rllib.connectors import module_to_env as to_env

from ...core.turns import AgentId
from ...errors import UnsupportedError
from ...policies import structure
from ...policies.preprocessing import Flatten, Moments, Normalize, Stage

# In some versions of Ray, this name is a functools.partial of the class.
FLATTEN = getattr(to_module.FlattenObservations, "func", to_module.FlattenObservations)
# RLlib's default connectors before and after the module, in their order.
_BATCHING = [
    to_module.AddObservationsFromEpisodesToBatch,
    to_module.AddTimeDimToBatchAndZeroPad,
    to_module.AddStatesFromEpisodesToBatch,
    to_module.BatchIndividualItems,
    to_module.NumpyToTensor,
]
_UNBATCHING = [
    to_env.GetActions,
    to_env.TensorToNumpy,
    to_env.UnBatchToIndividualItems,
    to_env.RemoveSingleTsTimeRankFromBatch,
    to_env.NormalizeAndClipActions,
    to_env.ListifyDataForVectorEnv,
]
_MAPPINGS = [to_module.AgentToModuleMapping, to_env.ModuleToAgentUnmapping]  # Only with several agents.


def observation_connectors(env_to_module: Any, module_to_env: Any) -> list[Any]:
    """The connectors that rewrite observations, if all the others are RLlib's defaults."""
    before, after = (
        [c for c in pipeline.connectors if type(c) not in _MAPPINGS] for pipeline in (env_to_module, module_to_env)
    )
    for connector in (*before, *after):
        if type(connector) not in (FLATTEN, to_module.MeanStdFilter, *_BATCHING, *_UNBATCHING):
            raise UnsupportedError(
                f"the connector {type(connector).__name__} is code, and a snapshot can hold only FlattenObservations "
                "and MeanStdFilter. Move its work into the module, or into the env"
            )
    own = before[: -len(_BATCHING)]
    if list(map(type, before[len(own) :])) != _BATCHING or list(map(type, after)) != _UNBATCHING:
        raise UnsupportedError("RLlib's default connectors are not all in their usual places")
    if len({type(connector) for connector in own} & {FLATTEN, to_module.MeanStdFilter}) != len(own):
        raise UnsupportedError("a connector appears twice")
    return own


def added_by_user(pipeline: Any) -> list[Any]:
    """The connectors that are not among RLlib's defaults."""
    return [own for own in pipeline.connectors if type(own) not in (*_BATCHING, *_UNBATCHING, *_MAPPINGS)]


def scaling_mode(module_to_env: Any) -> str:
    for connector in module_to_env.connectors:
        if type(connector) is to_env.NormalizeAndClipActions:
            if connector.normalize_actions:
                return "unsquash"
            if connector.clip_actions:
                return "clip"
    return "none"


def stages(connectors: Sequence[Any], agent_id: AgentId) -> list[Stage]:
    """What the connectors do now to this agent's observations."""
    found: list[Stage] = []
    for connector in connectors:
        space = of_agent(connector.input_observation_space, agent_id)
        if type(connector) is not FLATTEN:
            found.append(_normalize(connector, space, agent_id))
        elif agent_id is None or connector._agent_ids is None or agent_id in connector._agent_ids:
            found.append(_flatten(connector, space))
    return found


def statistics(connector: Any, agent_id: AgentId) -> list[Any]:
    """A ``MeanStdFilter``'s own ``RunningStat`` for each leaf."""
    if connector._filters is None:
        connector._init_new_filters()
    return list(tree.flatten(connector._filters[agent_id].running_stats))


def of_agent(space: Any, agent_id: AgentId) -> Any:
    return space if agent_id is None else space[agent_id]


def with_starts(space: Any) -> Any:
    """The env's own space, from the one that RLlib was shown, whose categories ``zero_based`` made start at 0."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: with_starts(child) for key, child in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_starts(child) for child in space.spaces])
    if hasattr(space, "env_start"):
        space = copy.copy(space)
        space.start = vars(space).pop("env_start")
    return space


def _flatten(connector: Any, space: Any) -> Flatten:
    removed = getattr(connector, "_keys_to_remove", ())  # Keys of the outermost Dict, which it leaves out.
    groups = sorted(space.spaces.items()) if isinstance(space, spaces.Dict) else [(None, space)]
    leaves = [(key, leaf) for key, child in groups for leaf in structure.leaves(child)]
    kept = [(index, leaf) for index, (key, leaf) in enumerate(leaves) if key not in removed]
    return Flatten([(index, structure.categories(leaf)) for index, leaf in kept])


def _normalize(connector: Any, space: Any, agent_id: AgentId) -> Normalize:
    moments: list[Moments | None] = []
    for leaf, statistic in zip(structure.leaves(space), statistics(connector, agent_id)):
        if structure.categories(leaf) is None:
            moments.append(Moments(statistic.num_pushes, statistic.mean_array, statistic.sum_sq_diff_array))
        else:
            moments.append(None)
    own = connector._filters[agent_id]
    clip = float(own.clip) if own.clip else None
    return Normalize(moments, bool(own.demean), bool(own.destd), clip, connector._update_stats)

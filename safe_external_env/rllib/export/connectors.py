"""Reads RLlib's connectors into a snapshot's stages and scaling, and names any that it cannot."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import tree
from gymnasium import spaces
from ray.rllib.connectors import env_to_module as into
from ray.rllib.connectors import module_to_env as out

from ...core.turns import AgentId
from ...errors import UnsupportedError
from ...policies import structure
from ...policies.preprocessing import Flatten, Moments, Normalize, Stage

# Some Rays export a partial under the class's name.
FLATTEN = getattr(into.FlattenObservations, "func", into.FlattenObservations)
_BATCHING = [
    into.AddObservationsFromEpisodesToBatch,
    into.AddTimeDimToBatchAndZeroPad,
    into.AddStatesFromEpisodesToBatch,
    into.BatchIndividualItems,
    into.NumpyToTensor,
]
_UNBATCHING = [
    out.GetActions,
    out.TensorToNumpy,
    out.UnBatchToIndividualItems,
    out.RemoveSingleTsTimeRankFromBatch,
    out.NormalizeAndClipActions,
    out.ListifyDataForVectorEnv,
]


def observation_connectors(env_to_module: Any, module_to_env: Any) -> list[Any]:
    """The connectors that rewrite observations, if all the others are RLlib's defaults."""
    mappings = (into.AgentToModuleMapping, out.ModuleToAgentUnmapping)
    before, after = (
        [c for c in pipeline.connectors if type(c) not in mappings] for pipeline in (env_to_module, module_to_env)
    )
    for connector in (*before, *after):
        if type(connector) not in (FLATTEN, into.MeanStdFilter, *_BATCHING, *_UNBATCHING):
            raise UnsupportedError(
                f"the connector {type(connector).__name__} is code, and a snapshot can hold only FlattenObservations "
                "and MeanStdFilter. Move its work into the module, or into the env"
            )
    own = before[: -len(_BATCHING)]
    if list(map(type, before[len(own) :])) != _BATCHING or list(map(type, after)) != _UNBATCHING:
        raise UnsupportedError("RLlib's default connectors are not all in their usual places")
    if len({type(connector) for connector in own} & {FLATTEN, into.MeanStdFilter}) != len(own):
        raise UnsupportedError("a connector appears twice")
    return own


def scaler(module_to_env: Any) -> Any:
    return next(c for c in module_to_env.connectors if type(c) is out.NormalizeAndClipActions)


def scaling_mode(module_to_env: Any) -> str:
    own = scaler(module_to_env)
    return "unsquash" if own.normalize_actions else "clip" if own.clip_actions else "none"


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
    """The env's own space, from the one that RLlib was shown."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: with_starts(child) for key, child in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([with_starts(child) for child in space.spaces])
    if hasattr(space, "env_start"):
        space = copy.copy(space)
        space.start = vars(space).pop("env_start")
    return space


def _flatten(connector: Any, space: Any) -> Flatten:
    removed = getattr(connector, "_keys_to_remove", ())
    groups = sorted(space.spaces.items()) if isinstance(space, spaces.Dict) else [(None, space)]
    leaves = [(key, leaf) for key, child in groups for leaf in structure.leaves(child)]
    return Flatten([(index, _categories(leaf)) for index, (key, leaf) in enumerate(leaves) if key not in removed])


def _categories(leaf: Any) -> Any:
    return [leaf.n] if isinstance(leaf, spaces.Discrete) else getattr(leaf, "nvec", None)


def _normalize(connector: Any, space: Any, agent_id: AgentId) -> Normalize:
    moments = [
        None if _categories(leaf) is not None else Moments(own.num_pushes, own.mean_array, own.sum_sq_diff_array)
        for leaf, own in zip(structure.leaves(space), statistics(connector, agent_id))
    ]
    own = connector._filters[agent_id]
    return Normalize(moments, bool(own.demean), bool(own.destd), float(own.clip or 0) or None, connector._update_stats)


preprocessors = observation_connectors  # Former name.

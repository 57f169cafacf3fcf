"""Flattens the observations for which RLlib has no encoder, as its old API stack did by itself."""

from __future__ import annotations

import logging
from typing import Any

import tree
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from ...errors import UnsupportedError

logger = logging.getLogger("safe_external_env")


def flatten_if_needed(pipeline: Any, config: Any) -> None:
    """Put RLlib's own connector first in the env-to-module pipeline, unless the user has taken charge.

    It rewrites the episodes, and the modules take their spaces from the pipeline, so the learner needs nothing.
    """
    specs = _module_specs(config)
    if config._env_to_module_connector is not None or not all(map(_is_rllibs_own, specs)):
        return
    space, multi_agent = pipeline.input_observation_space, config.is_multi_agent
    spaces = dict(space.items()) if multi_agent else {None: space}
    to_flatten = [agent_id for agent_id, own in spaces.items() if _needs_flattening(own)]
    if not to_flatten:
        return
    policy_specs = list(config.policies.values()) if isinstance(config.policies, dict) else []
    for spec in specs + policy_specs:
        declared = spec[1] if isinstance(spec, (tuple, list)) else getattr(spec, "observation_space", None)
        if _needs_flattening(declared):
            raise UnsupportedError(
                f"RLlib has no encoder for {declared}, which the config gives a policy as its observation space. "
                "Leave that space out of the policy's spec, and the runner flattens the observations."
            )
    logger.info("RLlib has no encoder for %s, so observations are flattened.", space)
    only_some = multi_agent and len(to_flatten) < len(spaces)
    pipeline.prepend(FlattenObservations(multi_agent=multi_agent, agent_ids=to_flatten if only_some else None))


def _module_specs(config: Any) -> list[Any]:
    spec = config._rl_module_spec
    if spec is None:
        return []
    return list(spec.rl_module_specs.values()) if hasattr(spec, "rl_module_specs") else [spec]


def _is_rllibs_own(spec: Any) -> bool:
    classes = (spec.module_class, spec.catalog_class)
    return all(cls is None or cls.__module__.startswith("ray.rllib.algorithms.") for cls in classes)


def _needs_flattening(space: Any) -> bool:
    if isinstance(space, Box):
        return len(space.shape) not in (1, 3)  # A vector or an image.
    parts = tree.flatten(get_base_struct_from_space(space))
    return all(isinstance(part, (Box, Discrete, MultiBinary, MultiDiscrete)) for part in parts)

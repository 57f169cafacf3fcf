"""Flattens the observations for which RLlib has no encoder, as its old API stack did by itself."""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np
import tree
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from ...errors import UnsupportedError
from ...policies import structure
from ..export.connectors import added_by_user
from ..pixels import ScalesFrames

_SMALLEST_IMAGE = 256  # In numbers. A smaller table, such as a board, suits a dense network.

logger = logging.getLogger("safe_external_env")


def flatten_if_needed(pipeline: ConnectorPipelineV2, config: AlgorithmConfig) -> None:
    """Put RLlib's own connector first in the env-to-module pipeline, unless the user has taken charge.

    It rewrites the episodes, and the modules take their spaces from the pipeline, so the learner needs nothing.
    """
    specs = _module_specs(config)
    if config._env_to_module_connector is not None or not all(map(_is_rllibs_own, specs)):
        return
    space, multi_agent = pipeline.input_observation_space, config.is_multi_agent
    spaces = _spaces_by_agent(pipeline, config)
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


def warn_of_flattened_images(pipeline: ConnectorPipelineV2, config: AlgorithmConfig) -> None:
    """After ``flatten_if_needed``. They stay flattened, since checkpoints hold the network that reads them."""
    if config._env_to_module_connector is not None or not added_by_user(pipeline):
        return
    flattened = filter(_needs_flattening, _spaces_by_agent(pipeline, config).values())
    image = next((leaf for space in flattened for leaf in structure.leaves(space) if _is_image(leaf)), None)
    if image is not None:
        logger.warning(
            "The image %s is flattened, unscaled, into %s inputs of a dense network, which learns slowly from it. "
            "For a CNN, make the image the whole observation, as a Box of shape (height, width, channels); or give "
            "config.rl_module(rl_module_spec=RLModuleSpec(module_class=...)) a module that reads each part itself.",
            image,
            f"{math.prod(image.shape):,}",
        )


def _spaces_by_agent(pipeline: ConnectorPipelineV2, config: AlgorithmConfig) -> dict[Any, Any]:
    space = pipeline.input_observation_space
    return dict(space.items()) if config.is_multi_agent else {None: space}


def _module_specs(config: Any) -> list[Any]:
    spec = config._rl_module_spec
    if spec is None:
        return []
    return list(spec.rl_module_specs.values()) if hasattr(spec, "rl_module_specs") else [spec]


def _is_rllibs_own(spec: Any) -> bool:
    classes = (spec.module_class, spec.catalog_class)
    return all(
        cls is None or cls.__module__.startswith("ray.rllib.algorithms.") or ScalesFrames in cls.__bases__
        for cls in classes
    )


def _is_image(space: Any) -> bool:
    return isinstance(space, Box) and len(space.shape) > 1 and math.prod(space.shape) >= _SMALLEST_IMAGE


def _needs_flattening(space: Any) -> bool:
    if isinstance(space, Box):
        # RLlib takes a vector of floats, or an image. Flattening makes floats of a vector of integers.
        return not (len(space.shape) == 3 or (len(space.shape) == 1 and np.dtype(space.dtype).kind == "f"))
    parts = tree.flatten(get_base_struct_from_space(space))
    return all(isinstance(part, (Box, Discrete, MultiBinary, MultiDiscrete)) for part in parts)

"""Lets RLlib's default modules take frames of integers, such as a camera's ``uint8``, on which PyTorch would fail.

The frames are scaled inside the module, in front of its CNN. So episodes, replay buffers and recordings keep the small
integers, and the learner, snapshots, policy files and ``warm_start`` cannot disagree about the scale. The module's
weights keep their names, and frames that a user's connector has already made floats of pass unchanged.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn.default_dqn_rl_module import DefaultDQNRLModule
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.default_ppo_rl_module import DefaultPPORLModule
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.default_sac_rl_module import DefaultSACRLModule
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.core.models.configs import CNNEncoderConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec


def _is_integer_image(space: Any) -> bool:
    return isinstance(space, Box) and len(space.shape) == 3 and np.dtype(space.dtype).kind != "f"


def scale_frames(pipeline: ConnectorPipelineV2, config: AlgorithmConfig) -> dict[str, Any]:
    """If the env-to-module pipeline gives such frames, have ``config`` name our catalogs for RLlib's own modules.

    Returns:
        The attributes of ``config`` that have changed. The learner's config needs them too.
    """
    space = pipeline.observation_space
    if not any(map(_is_integer_image, space.values() if config.is_multi_agent else [space])):
        return {}
    try:
        default = config.get_default_rl_module_spec()
    except NotImplementedError:  # The config is not an algorithm's.
        return {}
    spec = RLModuleSpec() if config._rl_module_spec is None else copy.deepcopy(config._rl_module_spec)
    modules = [spec]
    if isinstance(spec, MultiRLModuleSpec):
        spec.rl_module_specs = {**{name: RLModuleSpec() for name in config.policies}, **spec.rl_module_specs}
        modules = list(spec.rl_module_specs.values())
    changes = {}
    for own in modules:
        module_class = own.module_class or getattr(default, "module_class", object)
        catalog_class = own.catalog_class or getattr(default, "catalog_class", None)
        for base, rllibs, ours in _CATALOGS:
            is_rllibs = issubclass(module_class, base) and module_class.__module__.startswith("ray.rllib.")
            if is_rllibs and catalog_class in (None, rllibs):
                own.catalog_class = ours
                changes["_rl_module_spec"] = spec
    vars(config).update(changes)  # It is frozen.
    return changes


@dataclasses.dataclass
class _FrameEncoderConfig(CNNEncoderConfig):
    middle: float = 0.0
    half_range: float = 1.0

    def build(self, framework: str = "torch") -> Any:
        encoder = super().build(framework=framework)
        encoder.net.register_forward_pre_hook(self._scale)  # A layer in its place would rename the weights.
        return encoder

    def _scale(self, network: Any, inputs: tuple[Any]) -> Any:
        [frames] = inputs
        return frames if frames.is_floating_point() else (frames.to(torch.float32) - self.middle) / self.half_range


class ScalesFrames:
    """From the bounds of the Box to -1 and 1. Checkpoints depend on this scale, so it must never change."""

    @classmethod
    def _get_encoder_config(cls, observation_space: Any, *args: Any, **kwargs: Any) -> Any:
        config = super()._get_encoder_config(observation_space, *args, **kwargs)  # type: ignore[misc]
        if type(config) is not CNNEncoderConfig:  # An LSTM's, which comes here again for its CNN.
            return config
        low, high = float(observation_space.low.min()), float(observation_space.high.max())
        if not observation_space.is_bounded() or low == high:
            return _FrameEncoderConfig(**vars(config))
        return _FrameEncoderConfig(**vars(config), middle=(low + high) / 2, half_range=(high - low) / 2)


class PixelPPOCatalog(ScalesFrames, PPOCatalog):
    """Also APPO's and IMPALA's."""


class PixelSACCatalog(ScalesFrames, SACCatalog):
    pass


class PixelDQNCatalog(ScalesFrames, DQNCatalog):
    pass


_CATALOGS = (
    (DefaultPPORLModule, PPOCatalog, PixelPPOCatalog),
    (DefaultSACRLModule, SACCatalog, PixelSACCatalog),
    (DefaultDQNRLModule, DQNCatalog, PixelDQNCatalog),
)
for *_, _catalog in _CATALOGS:  # A checkpoint names the class by its module, and only the top level never moves.
    _catalog.__module__ = "safe_external_env"

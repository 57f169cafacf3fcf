"""What RLlib's default connectors do for one agent with a feed-forward module, without running them.

For a small network they cost several times the forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.framework import try_import_torch
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import clip_action, unbatch, unsquash_action

from ...core.ledger import SOLO, AgentId
from ...core.records import Step
from .policy import Policy, choose_best, has_box
from .tracks import Decision, Track

torch, _ = try_import_torch()

_DEFAULT_CONNECTORS = [
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
    module_to_env.GetActions,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.NormalizeAndClipActions,
    module_to_env.ListifyDataForVectorEnv,
]
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class DirectPolicy(Policy):
    """Gives the same columns, from the same distributions, as ``Policy``."""

    @staticmethod
    def serves(runner: Any) -> bool:
        connectors = (*runner._env_to_module.connectors, *runner._module_to_env.connectors)
        module = runner.module
        return (
            [type(connector) for connector in connectors] == _DEFAULT_CONNECTORS
            and isinstance(runner.env.observation_space, Box)
            and isinstance(module, TorchRLModule)
            and type(module).forward_exploration is TorchRLModule.forward_exploration
            and type(module).forward_inference is TorchRLModule.forward_inference
            and not module.is_stateful()
        )

    def __init__(self, runner: Any, random: np.random.Generator) -> None:
        super().__init__(runner)
        self._random = random
        self._device = None if str(runner._device) == "cpu" else runner._device
        space, scaler = runner.env.observation_space, self._outward[-2]
        self._dtype = np.float32 if space.dtype == np.float64 else space.dtype
        self._struct = scaler._action_space_struct
        self._scale = unsquash_action if scaler.normalize_actions else clip_action if scaler.clip_actions else None
        if not has_box(runner.env.action_space):
            self._scale = None

    def observe(self, steps: Sequence[Step], tracks: Sequence[Track], explore: bool) -> Any:
        # From the episodes, since a callback may have edited them.
        return [track.episode.observations.data[-1] for track in tracks]

    def decide(self, observed: Any, tracks: Sequence[Track], explore: bool, t: int) -> list[dict[AgentId, Decision]]:
        module = self.module
        observations = torch.from_numpy(np.array(observed, dtype=self._dtype))
        batch = {Columns.OBS: observations if self._device is None else observations.to(self._device)}
        # The public methods add only a walk over all submodules, to put them in eval mode.
        if module.training:
            module.eval()
        output = module._forward_exploration(batch, t=t) if explore else module._forward_inference(batch)

        draw = None
        if not explore:
            choose_best(output, module)
        if Columns.ACTIONS not in output:
            draw = _DRAWS.get(module.get_exploration_action_dist_cls()) if explore else None
            if draw is None:
                self._outward[0]._get_actions(output, module, explore)
        columns = {name: _to_numpy(values) for name, values in output.items()}
        if draw is None:
            actions = columns.pop(Columns.ACTIONS)
        else:
            actions, logp = draw(columns[Columns.ACTION_DIST_INPUTS], self._random)
            if math.isnan(logp.sum()):
                raise ValueError("The module's output holds NaN, so it has no action. Training has diverged.")
            columns.setdefault(Columns.ACTION_LOGP, logp)
        for_env = actions if self._scale is None else self._scale(actions, self._struct)

        actions, for_env = _rows(actions), _rows(for_env)
        rows = [(name, _rows(values)) for name, values in columns.items()]
        return [
            {SOLO: Decision(actions[row], for_env[row], {name: values[row] for name, values in rows})}
            for row in range(len(tracks))
        ]


def _to_numpy(values: Any) -> Any:
    if type(values) is torch.Tensor and values.dtype is torch.float32:
        return values.numpy(force=True)
    return convert_to_numpy(values)


def _rows(values: Any) -> Any:
    return values if isinstance(values, np.ndarray) else unbatch(values)


def _draw_category(logits: Any, random: np.random.Generator) -> tuple[Any, Any]:
    """The Gumbel-max trick."""
    actions = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return actions.astype(np.int32), logits[np.arange(len(logits)), actions] - np.logaddexp.reduce(logits, axis=1)


def _draw_gaussian(inputs: Any, random: np.random.Generator) -> tuple[Any, Any]:
    width = inputs.shape[1] // 2
    mean, log_std = inputs[:, :width], inputs[:, width:]
    std = np.exp(log_std)
    actions = mean + std * random.standard_normal(mean.shape, dtype=np.float32)
    # From the rounded action, as the learner will compute it.
    return actions, (-0.5 * ((actions - mean) / std) ** 2 - log_std - _HALF_LOG_TWO_PI).sum(axis=1)


_DRAWS = {TorchCategorical: _draw_category, TorchDiagGaussian: _draw_gaussian}

"""An RLModule's forward pass as a function from tensors to tensors, which is what ONNX can hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch import torch_distribution as distributions
from ray.rllib.utils.numpy import convert_to_numpy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...policies import structure
from ...policies.distributions import ActionDistribution

_KINDS = {
    distributions.TorchCategorical: ("categorical", spaces.Discrete),
    distributions.TorchMultiCategorical: ("multi_categorical", spaces.MultiDiscrete),
    distributions.TorchDiagGaussian: ("gaussian", spaces.Box),
    distributions.TorchSquashedGaussian: ("squashed_gaussian", spaces.Box),
}
_FORWARDS = ("forward_inference", "_forward_inference", "forward_exploration", "_forward_exploration")


def is_plain_dqn(module: Any) -> bool:
    """Whether it chooses actions as RLlib's DQN does: the greatest Q-value, or with some chance a random one."""
    return all(getattr(type(module), name) is getattr(DefaultDQNTorchRLModule, name) for name in _FORWARDS)


def numpy_distribution(distribution: Any, space: Any) -> ActionDistribution | None:
    """The same distribution in NumPy, if it is one of RLlib's own."""
    leaves = structure.leaves(space)
    kinds = [_KINDS.get(own, (None, ())) for own in _leaf_classes(distribution)]
    if len(kinds) != len(leaves) or not all(isinstance(leaf, fits) for leaf, (_, fits) in zip(leaves, kinds)):
        return None
    return ActionDistribution([str(name) for name, _ in kinds], space)


def _leaf_classes(distribution: Any) -> list[Any]:
    """The distribution of each leaf. RLlib binds a nested one's parts in a subclass that it makes on the fly."""
    if distribution.__qualname__.endswith("get_partial_dist_cls.<locals>.DistributionPartial"):
        parent, bound = distribution.__base__, distribution._merge_kwargs()
        if parent is distributions.TorchMultiDistribution:
            children = tree.flatten(bound["child_distribution_cls_struct"])
            return [leaf for child in children for leaf in _leaf_classes(child)]
        return [parent if bound.keys() <= {"space", "input_lens"} else None]
    return [distribution]


def best_action(distribution: Any) -> Any:
    """As RLlib's ``to_deterministic().sample()``, but with the tanh that it leaves out of SAC's action."""
    own_rule = type(distribution).to_deterministic  # A subclass that has its own keeps it.
    if own_rule is distributions.TorchSquashedGaussian.to_deterministic:
        return distribution._squash(distribution.loc)
    if own_rule is distributions.TorchMultiDistribution.to_deterministic:
        return tree.map_structure(best_action, distribution._original_struct)
    return distribution.to_deterministic().sample()


def initial_state(module: Any) -> list[Any]:
    return list(tree.flatten(convert_to_numpy(module.get_initial_state()))) if module.is_stateful() else []


class BranchError(Exception):
    """While tracing: what the module does next depends on a tensor's value, which a graph cannot follow."""


class FlatForward(torch.nn.Module):
    """Takes the leaves of the observations and of the state, with no axis of time.

    Returns, by name: with ``has_distribution`` its inputs, or else the leaves of the best actions; with
    ``all_columns``, the module's other outputs; and the leaves of the next state.
    """

    def __init__(self, module: Any, has_distribution: bool, all_columns: bool) -> None:
        super().__init__()
        self.module = module
        self._has_distribution = has_distribution
        self._all_columns = all_columns
        self._dqn = is_plain_dqn(module)
        self._observation_leaves = len(structure.leaves(module.observation_space))
        self._join = structure.joiner(module.observation_space)
        self._state_layout = None  # Only its nesting. Tensors here would be traced as constants.
        if module.is_stateful():
            self._state_layout = tree.map_structure(lambda _: 0, module.get_initial_state())

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        try:
            return tuple(self.named(leaves).values())
        except GuardOnDataDependentSymNode:  # If this one got out, PyTorch would print the graph so far.
            raise BranchError("it has a data-dependent branch, such as an `if` on a tensor. Use torch.where") from None

    def named(self, leaves: Sequence[Any], t: int | None = None) -> dict[str, Any]:
        """With ``t``, what the module gives for exploration at that step."""
        module, batch = self.module, self.batch(leaves)
        if self._dqn:
            values = module.compute_q_values(batch)
            output = {QF_PREDS: values[QF_PREDS], Columns.STATE_OUT: values.get(Columns.STATE_OUT)}
        else:
            output = dict(module.forward_inference(batch) if t is None else module.forward_exploration(batch, t=t))
        state = output.pop(Columns.STATE_OUT, None)
        if self._has_distribution and Columns.ACTIONS not in output:
            first = QF_PREDS if self._dqn else Columns.ACTION_DIST_INPUTS
            named = {first: output.pop(first)}
        else:
            if Columns.ACTIONS not in output:
                distribution = module.get_inference_action_dist_cls().from_logits(output[Columns.ACTION_DIST_INPUTS])
                output[Columns.ACTIONS] = best_action(distribution)
            named = {f"action_{i}": leaf for i, leaf in enumerate(tree.flatten(output.pop(Columns.ACTIONS)))}
        if self._all_columns:
            named.update(output)
        for name, value in named.items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"its output {name!r} is a {type(value).__name__}, not a tensor")
        if self._state_layout:
            named = {name: value.squeeze(1) for name, value in named.items()}
            named.update({f"state_out_{i}": leaf for i, leaf in enumerate(tree.flatten(state))})
        return {name: _as_stored(value) for name, value in named.items()}

    def batch(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """The leaves as the module takes them."""
        observed = leaves[: self._observation_leaves]
        if not self._state_layout:
            return {Columns.OBS: self._join(observed)}
        return {
            Columns.OBS: self._join([leaf.unsqueeze(1) for leaf in observed]),
            Columns.STATE_IN: tree.unflatten_as(self._state_layout, leaves[self._observation_leaves :]),
        }


def _as_stored(value: Any) -> Any:
    """In the type in which RLlib stores it. A cast to the same type would still add a node to the graph."""
    if value.is_floating_point() and value.dtype != torch.float32:
        return value.to(torch.float32)
    if value.dtype == torch.int64:
        return value.to(torch.int32)
    return value

"""From episodes to actions, through the runner's own connector pipelines and module."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.env_to_module import AgentToModuleMapping
from ray.rllib.connectors.module_to_env import GetActions, NormalizeAndClipActions
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ...core.episode_state import Step
from ...core.turns import SOLO, AgentId
from ...errors import UnsupportedError
from ...policies import structure
from ...policies.distributions import refuse_nan
from ...policies.scaling import Scaling
from ..export.connectors import observation_connectors, scaling_mode
from ..export.forward import best_action, numpy_distribution
from ..export.sources import PolicySource
from .builders import AgentDecision, EpisodeBuilder
from .served_env import ServedEnv


class ConnectorPolicy:
    """Runs the connectors as the stock runner does, without the timer around each.

    RLlib's default ones only stack rows, draw and scale, but cost several times a small network's forward pass. Where
    no connector of the user's could tell, that is done here in NumPy.
    """

    def __init__(
        self,
        source: PolicySource,
        env: ServedEnv,
        shared: dict[str, Any],
        metrics: MetricsLogger,
        random: np.random.Generator,
    ) -> None:
        """``shared`` is the connectors' ``shared_data``, and ``metrics`` is what they log to."""
        self._env = env
        self._shared = shared
        self._metrics = metrics
        self._random = random
        self.module = source.module
        self._multi_agent = env.handle.schema.multi_agent
        self._to_module = list(source.env_to_module.connectors)
        self._to_env = list(source.module_to_env.connectors)
        self._scaler = next((c for c in self._to_env if isinstance(c, NormalizeAndClipActions)), None)
        self._undeclared_agents = self._multi_agent and not env.agents_declared
        if self._undeclared_agents:
            self._accept_undeclared_agents()
        self._preprocessors = self._preprocessors_of_numpy_path(source)  # None if the whole pipelines must run.
        if self._preprocessors is not None:
            self._device = next(self.module.parameters(), torch.zeros(0)).device
            space = env.action_space
            distribution = numpy_distribution(self.module.get_exploration_action_dist_cls(), space)
            self._distribution = distribution if distribution and distribution.has_rllibs_logp else None
            self._scaling = Scaling(scaling_mode(source.module_to_env), space)
            self._split, self._join = structure.splitter(space), structure.joiner(space)

    def observe(self, steps: Sequence[Step], builders: Sequence[EpisodeBuilder], explore: bool) -> Any:
        """Pass each builder's newest observation through the connectors, which must see it exactly once.

        Returns the ``module_input`` for ``decide``.
        """
        if self._preprocessors is not None:
            if self._preprocessors:
                self._run_connectors(self._preprocessors, {}, builders, explore)
            return [builder.episode.observations.data[-1] for builder in builders]
        before = dict(self._shared)
        batch = self._run_connectors(self._to_module, {}, builders, explore, **self._raw_columns(steps, builders))
        newly_shared = {key: value for key, value in self._shared.items() if before.get(key) is not value}
        return batch, newly_shared

    def decide(
        self, module_input: Any, builders: Sequence[EpisodeBuilder], explore: bool, t: int
    ) -> list[dict[AgentId, AgentDecision]]:
        """For each builder, the actions of the agents whose turn it is. ``t`` is for exploration schedules."""
        if self._preprocessors is not None:
            return self._decide_in_numpy(module_input, explore, t)
        batch, newly_shared = module_input
        self._shared.update(newly_shared)  # Another group of episodes may have overwritten these since ``observe``.
        output = self.module.forward_exploration(batch, t=t) if explore else self.module.forward_inference(batch)
        columns = self._run_connectors(self._to_env, output, builders, explore)
        actions = columns.pop(Columns.ACTIONS)
        for_env = columns.pop(Columns.ACTIONS_FOR_ENV, actions)
        decided = []
        if self._multi_agent:
            for row, by_agent in enumerate(actions):
                decisions = {}
                for agent_id, action in by_agent.items():
                    extras = {name: own[row][agent_id] for name, own in columns.items() if agent_id in own[row]}
                    decisions[agent_id] = AgentDecision(action, for_env[row][agent_id], extras)
                decided.append(decisions)
        else:
            for row, (action, scaled) in enumerate(zip(unbatch(actions), unbatch(for_env))):
                extras = {name: own[row] for name, own in columns.items()}
                decided.append({SOLO: AgentDecision(action, scaled, extras)})
        return decided

    def with_action(
        self, decision: AgentDecision, builder: EpisodeBuilder, agent_id: AgentId, action: Any
    ) -> AgentDecision:
        """``decision`` with another action, given as the driver has it, and that action's log-probability.

        The distribution is the one that the decision came from, whatever the weights are by now.
        """
        action = self._env.from_driver(agent_id, action)
        stored, extras = action, decision.extras
        if self._scaler is not None and self._scaler.normalize_actions:
            struct = self._scaler._action_space_struct
            struct = struct[agent_id] if self._multi_agent else struct
            scaled = map(_to_policy_scale, tree.flatten(action), tree.flatten(struct))
            stored = tree.unflatten_as(struct, list(scaled))
        leaves = map(_same_type_and_shape, tree.flatten(stored), tree.flatten(decision.action))
        stored = tree.unflatten_as(decision.action, list(leaves))
        if Columns.ACTION_LOGP in extras:
            module = self.module[builder.episode.module_for(agent_id)] if self._multi_agent else self.module
            extras = {**extras, Columns.ACTION_LOGP: _log_probability(module, extras, stored)}
        return AgentDecision(stored, action, extras)

    def _preprocessors_of_numpy_path(self, source: PolicySource) -> list[Any] | None:
        """The connectors that still run if NumPy can replace the default ones, which is for one agent and a Box."""
        module = self.module
        if self._multi_agent or not isinstance(module, TorchRLModule) or module.is_stateful():
            return None
        public = ("forward_exploration", "forward_inference")
        if any(getattr(type(module), name) is not getattr(TorchRLModule, name) for name in public):
            return None
        try:
            module.get_exploration_action_dist_cls()
            found = observation_connectors(source.env_to_module, source.module_to_env)
        except (UnsupportedError, ValueError):  # The latter, from a module that has no distribution.
            return None
        return found if isinstance(source.env_to_module.observation_space, Box) else None

    def _decide_in_numpy(self, observed: list[Any], explore: bool, t: int) -> list[dict[AgentId, AgentDecision]]:
        module, rows = self.module, np.array(observed)
        observations = torch.from_numpy(rows.astype(np.float32) if rows.dtype == np.float64 else rows)
        batch = {Columns.OBS: observations.to(self._device)}
        if module.training:  # All that the public forward methods add is this, at the cost of visiting each layer.
            module.eval()
        output = module._forward_exploration(batch, t=t) if explore else module._forward_inference(batch)
        distribution = self._distribution if explore and Columns.ACTIONS not in output else None
        if not explore:
            choose_best(output, module)
        elif distribution is None:
            self._to_env[0]._get_actions(output, module, explore)  # RLlib's GetActions, for a distribution we lack.
        columns = {name: _to_numpy(values) for name, values in output.items()}
        if distribution is None:
            leaves = self._split(columns.pop(Columns.ACTIONS))
        else:
            inputs = columns[Columns.ACTION_DIST_INPUTS]
            refuse_nan(inputs)
            leaves = distribution.sample(inputs, self._random)
            columns.setdefault(Columns.ACTION_LOGP, distribution.logp(inputs, leaves))
        for_env = self._scaling(leaves)
        rows_by_column = {name: own if isinstance(own, np.ndarray) else unbatch(own) for name, own in columns.items()}
        decided: list[dict[AgentId, AgentDecision]] = []
        for row in range(len(observed)):
            action = self._join([leaf[row] for leaf in leaves])
            extras = {name: own[row] for name, own in rows_by_column.items()}
            decided.append({SOLO: AgentDecision(action, for_env[row], extras)})
        return decided

    def _accept_undeclared_agents(self) -> None:
        """Undeclared agents share their spaces, but these connectors look them up by id."""
        if self._scaler is not None:
            self._scaler._action_space_struct = _SameForAll(self._scaler._action_space_struct)
        for connector in self._to_module:
            if isinstance(connector, FlattenObservations) and connector._multi_agent:
                connector._input_obs_base_struct = _SameForAll(connector._input_obs_base_struct)
                space = connector._input_observation_space = copy.copy(connector.input_observation_space)
                space.spaces = _SameForAll(space.spaces)

    def _run_connectors(
        self, connectors: list[Any], batch: Any, builders: Sequence[EpisodeBuilder], explore: bool, **raw: Any
    ) -> Any:
        episodes = [builder.episode for builder in builders]
        for connector in connectors:
            if isinstance(connector, AgentToModuleMapping):
                _leave_out_finished_agents(batch, episodes)
            elif not explore and isinstance(connector, GetActions):
                self._choose_best(batch)
            try:
                batch = connector(
                    rl_module=self.module,
                    batch=batch,
                    episodes=episodes,
                    explore=explore,
                    shared_data=self._shared,
                    metrics=self._metrics,
                    **raw,
                )
            except KeyError as error:
                original = error.__context__ or error  # Some connectors raise a second one, in words.
                missing = original.args[0] if original.args else None
                if self._undeclared_agents and any(missing == a for episode in episodes for a in episode.agent_ids):
                    raise UnsupportedError(
                        f"{type(connector).__name__} needs to know agent {missing!r} in advance. List the agents "
                        "in the env's `possible_agents`, or give it a dict of spaces by agent id."
                    ) from error
                raise
            if not isinstance(batch, dict):
                raise TypeError(f"{type(connector).__name__} must return the batch, but it returned {batch!r}.")
        return batch

    def _choose_best(self, batch: dict[str, Any]) -> None:
        if self._multi_agent:
            for module_id, output in batch.items():
                choose_best(output, self.module[module_id])
        else:
            choose_best(batch, self.module)

    def _raw_columns(self, steps: Sequence[Step], builders: Sequence[EpisodeBuilder]) -> dict[str, list[Any]]:
        """The env's latest inputs and outputs, which the stock runner offers to connectors as keywords."""
        raw: dict[str, list[Any]] = {}
        for column, field in _FIELDS_OF_TURN.items():
            if self._multi_agent:
                raw[column] = [{a: getattr(turn, field) for a, turn in own.turns.items()} for own in builders]
            else:
                raw[column] = [getattr(own.turns[SOLO], field) for own in builders]
        if not all(step.first for step in steps):
            actions = [{a: chosen.action for a, chosen in own.previous_decisions.items()} for own in builders]
            raw[Columns.ACTIONS] = actions if self._multi_agent else [own.get(SOLO) for own in actions]
        return raw


_FIELDS_OF_TURN = {
    Columns.OBS: "observation",
    Columns.REWARDS: "reward",
    Columns.INFOS: "info",
    Columns.TERMINATEDS: "terminated",
    Columns.TRUNCATEDS: "truncated",
}


class _SameForAll(dict[Any, Any]):
    def __missing__(self, agent_id: AgentId) -> Any:
        return next(iter(self.values()))


def _leave_out_finished_agents(batch: dict[str, Any], episodes: Sequence[Any]) -> None:
    """Ray 2.55 and earlier would ask the module for their actions, and look for them after a cut."""
    finished = {(e.id_, agent_id) for e in episodes for agent_id, own in e.agent_episodes.items() if own.is_done}
    if not finished:
        return
    for items in batch.values():
        for key in [key for key in items if isinstance(key, tuple) and key[:2] in finished]:
            del items[key]


def choose_best(output: dict[str, Any], module: Any) -> None:
    """Add the best actions to a module's output, with the log-probability that a learner will compare with.

    RLlib's own connector reports zeros, in the action's shape.
    """
    if Columns.ACTIONS in output or Columns.ACTION_DIST_INPUTS not in output:
        return
    inputs = output[Columns.ACTION_DIST_INPUTS]
    best = best_action(module.get_inference_action_dist_cls().from_logits(inputs))
    output[Columns.ACTIONS] = best
    if Columns.ACTION_LOGP not in output:
        output[Columns.ACTION_LOGP] = module.get_exploration_action_dist_cls().from_logits(inputs).logp(best)


def _to_numpy(values: Any) -> Any:
    if type(values) is torch.Tensor and values.dtype is torch.float32:
        return values.numpy(force=True)
    return convert_to_numpy(values)


def _same_type_and_shape(value: Any, example: Any) -> Any:
    array = np.asarray(value, dtype=np.asarray(example).dtype).reshape(np.shape(example))
    return array[()]  # A scalar, if it has no dimensions.


def _to_policy_scale(action: Any, space: Any) -> Any:
    """The inverse of RLlib's ``unsquash_action``. Its ``normalize_action`` is not, for every Box."""
    if not (isinstance(space, Box) and space.is_bounded()):
        return action
    if np.issubdtype(space.dtype, np.integer):
        return action - space.low
    if space.dtype not in (np.float32, np.float64):
        return action
    half = space.high / 2 - space.low / 2
    return (action - (space.low + half)) / np.where(half > 0, half, 1)


def _batch_of_one(value: Any) -> Any:
    return convert_to_torch_tensor(tree.map_structure(lambda leaf: np.array([leaf]), value))


def _log_probability(module: Any, extras: dict[str, Any], action: Any) -> Any:
    if Columns.ACTION_DIST_INPUTS not in extras:
        raise UnsupportedError(
            f"{type(module).__name__} gives its own action's log-probability, but no way to compute that of a "
            f"logged, applied or random action. Have it return Columns.ACTION_DIST_INPUTS too."
        )
    inputs = _batch_of_one(extras[Columns.ACTION_DIST_INPUTS])
    logp = module.get_exploration_action_dist_cls().from_logits(inputs).logp(_batch_of_one(action))
    return np.full(np.shape(extras[Columns.ACTION_LOGP]), logp.item(), dtype=np.float32)[()]

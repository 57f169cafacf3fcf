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
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ...core.records import Step
from ...core.turns import SOLO, AgentId
from ...errors import UnsupportedError
from ...policies import structure
from ...policies.distributions import refuse_nan
from ...policies.scaling import Scaling
from ..export.connectors import preprocessors, scaling_mode
from ..export.forward import draw_of
from .tracks import Decision, Track


class Policy:
    """Runs the connectors as the stock runner does, less the timer around each.

    RLlib's default ones only stack rows, draw and scale, but cost several times a small network's forward pass. Where
    no connector of the user's could tell, that is done here in NumPy.
    """

    def __init__(self, runner: Any, random: np.random.Generator) -> None:
        self._runner = runner
        self._random = random
        self.module = runner.module
        self._multi_agent = runner.env.port.schema.multi_agent
        self._inward = list(runner._env_to_module.connectors)
        self._outward = list(runner._module_to_env.connectors)
        self._scaler = next((c for c in self._outward if isinstance(c, NormalizeAndClipActions)), None)
        self._undeclared_agents = self._multi_agent and not runner.env.agents_declared
        self._shared: dict[str, Any] = runner._shared_data
        if self._undeclared_agents:
            self._admit_any_agent()
        self._preprocessors = self._only_preprocessors()
        if self._preprocessors is not None:
            space = runner.env.action_space
            draw = draw_of(self.module.get_exploration_action_dist_cls(), space)
            self._draw = draw if draw and draw.has_rllibs_logp else None
            self._scaling = Scaling(scaling_mode(runner._module_to_env), space)
            self._split, self._join = structure.splitter(space), structure.joiner(space)

    def observe(self, steps: Sequence[Step], tracks: Sequence[Track], explore: bool) -> Any:
        """Pass each track's newest observation through the connectors, which must see it exactly once."""
        if self._preprocessors is not None:
            if self._preprocessors:
                self._through(self._preprocessors, {}, tracks, explore)
            return [track.episode.observations.data[-1] for track in tracks]
        before = dict(self._shared)
        batch = self._through(self._inward, {}, tracks, explore, **self._raw_columns(steps, tracks))
        return batch, {key: value for key, value in self._shared.items() if before.get(key) is not value}

    def decide(self, observed: Any, tracks: Sequence[Track], explore: bool, t: int) -> list[dict[AgentId, Decision]]:
        if self._preprocessors is not None:
            return self._decide_in_numpy(observed, explore, t)
        batch, notes = observed
        self._shared.update(notes)  # Other episodes may have been observed since.
        output = self.module.forward_exploration(batch, t=t) if explore else self.module.forward_inference(batch)
        columns = self._through(self._outward, output, tracks, explore)
        actions = columns.pop(Columns.ACTIONS)
        for_env = columns.pop(Columns.ACTIONS_FOR_ENV, actions)
        if not self._multi_agent:
            return [
                {SOLO: Decision(action, scaled, {name: values[row] for name, values in columns.items()})}
                for row, (action, scaled) in enumerate(zip(unbatch(actions), unbatch(for_env)))
            ]
        return [
            {
                agent_id: Decision(
                    action,
                    for_env[row][agent_id],
                    {name: values[row][agent_id] for name, values in columns.items() if agent_id in values[row]},
                )
                for agent_id, action in by_agent.items()
            }
            for row, by_agent in enumerate(actions)
        ]

    def overrule(self, decision: Decision, track: Track, agent_id: AgentId, action: Any) -> Decision:
        """``decision`` with another action, given as the driver has it, and that action's log-probability.

        The distribution is the one that the decision came from, whatever the weights are by now.
        """
        action = self._runner.env.from_driver(agent_id, action)
        stored, extras = action, decision.extras
        if self._scaler is not None and self._scaler.normalize_actions:
            struct = self._scaler._action_space_struct
            struct = struct[agent_id] if self._multi_agent else struct
            stored = tree.unflatten_as(struct, list(map(_squash, tree.flatten(action), tree.flatten(struct))))
        stored = tree.unflatten_as(
            decision.action,
            [
                np.asarray(new, dtype=np.asarray(old).dtype).reshape(np.shape(old))[()]
                for new, old in zip(tree.flatten(stored), tree.flatten(decision.action))
            ],
        )
        if Columns.ACTION_LOGP in extras:
            module = self.module[track.episode.module_for(agent_id)] if self._multi_agent else self.module
            extras = {**extras, Columns.ACTION_LOGP: _log_probability(module, extras, stored)}
        return Decision(stored, action, extras)

    def _only_preprocessors(self) -> list[Any] | None:
        """The connectors that must run, if the default ones need not: for one agent, on vectors or images."""
        runner, module = self._runner, self.module
        if self._multi_agent or not isinstance(module, TorchRLModule) or module.is_stateful():
            return None
        public = ("forward_exploration", "forward_inference")
        if any(getattr(type(module), name) is not getattr(TorchRLModule, name) for name in public):
            return None
        try:
            module.get_exploration_action_dist_cls()
            found = preprocessors(runner._env_to_module, runner._module_to_env)
        except (UnsupportedError, ValueError):  # The latter, from a module that has no distribution.
            return None
        return found if isinstance(runner._env_to_module.observation_space, Box) else None

    def _decide_in_numpy(self, observed: list[Any], explore: bool, t: int) -> list[dict[AgentId, Decision]]:
        module, rows = self.module, np.array(observed)
        observations = torch.from_numpy(rows.astype(np.float32) if rows.dtype == np.float64 else rows)
        batch = {Columns.OBS: observations.to(self._runner._device)}
        if module.training:  # The public methods add only a walk over all submodules, to do this.
            module.eval()
        output = module._forward_exploration(batch, t=t) if explore else module._forward_inference(batch)
        draw = self._draw if explore and Columns.ACTIONS not in output else None
        if not explore:
            choose_best(output, module)
        elif draw is None:
            self._outward[0]._get_actions(output, module, explore)
        columns = {name: _to_numpy(values) for name, values in output.items()}
        if draw is None:
            leaves = self._split(columns.pop(Columns.ACTIONS))
        else:
            inputs = columns[Columns.ACTION_DIST_INPUTS]
            refuse_nan(inputs)
            leaves = draw.sample(inputs, self._random)
            columns.setdefault(Columns.ACTION_LOGP, draw.logp(inputs, leaves))
        for_env = self._scaling(leaves)
        extras = [(name, own if isinstance(own, np.ndarray) else unbatch(own)) for name, own in columns.items()]
        return [
            {SOLO: Decision(self._join([leaf[i] for leaf in leaves]), for_env[i], {n: own[i] for n, own in extras})}
            for i in range(len(observed))
        ]

    def _admit_any_agent(self) -> None:
        """Undeclared agents share their spaces, but these connectors look them up by id."""
        if self._scaler is not None:
            self._scaler._action_space_struct = _SameForAll(self._scaler._action_space_struct)
        for connector in self._inward:
            if isinstance(connector, FlattenObservations) and connector._multi_agent:
                connector._input_obs_base_struct = _SameForAll(connector._input_obs_base_struct)
                space = connector._input_observation_space = copy.copy(connector.input_observation_space)
                space.spaces = _SameForAll(space.spaces)

    def _through(self, connectors: list[Any], batch: Any, tracks: Sequence[Track], explore: bool, **raw: Any) -> Any:
        episodes = [track.episode for track in tracks]
        for connector in connectors:
            if isinstance(connector, AgentToModuleMapping):
                _leave_out_finished_agents(batch, episodes)
            elif not explore and isinstance(connector, GetActions):
                for module_id, output in batch.items() if self._multi_agent else [(None, batch)]:
                    choose_best(output, self.module[module_id] if self._multi_agent else self.module)
            try:
                batch = connector(
                    rl_module=self.module,
                    batch=batch,
                    episodes=episodes,
                    explore=explore,
                    shared_data=self._shared,
                    metrics=self._runner.metrics,
                    **raw,
                )
            except KeyError as error:
                missing = (error.__context__ or error).args[:1]  # Some connectors reword it.
                if self._undeclared_agents and any(missing == (a,) for e in episodes for a in e.agent_ids):
                    raise UnsupportedError(
                        f"{type(connector).__name__} needs to know agent {missing[0]!r} in advance. List the agents "
                        "in the env's `possible_agents`, or give it a dict of spaces by agent id."
                    ) from error
                raise
            if not isinstance(batch, dict):
                raise TypeError(f"{type(connector).__name__} must return the batch, but it returned {batch!r}.")
        return batch

    def _raw_columns(self, steps: Sequence[Step], tracks: Sequence[Track]) -> dict[str, list[Any]]:
        """The env's latest inputs and outputs, which the stock runner offers to connectors as keywords."""
        if self._multi_agent:
            raw = {c: [{a: getattr(t, f) for a, t in own.turns.items()} for own in tracks] for c, f in _RAW.items()}
            actions: list[Any] = [{a: decision.action for a, decision in own.previous.items()} for own in tracks]
        else:
            raw = {column: [getattr(own.turns[SOLO], field) for own in tracks] for column, field in _RAW.items()}
            actions = [own.previous[SOLO].action if own.previous else None for own in tracks]
        return raw if all(step.first for step in steps) else {**raw, Columns.ACTIONS: actions}


_RAW = {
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
    for items in batch.values() if finished else ():
        for key in [key for key in items if isinstance(key, tuple) and key[:2] in finished]:
            del items[key]


def choose_best(output: dict[str, Any], module: Any) -> None:
    """Add the best actions to a module's output, with the log-probability that a learner will compare with.

    RLlib's own connector reports zeros, in the action's shape.
    """
    if Columns.ACTIONS in output or Columns.ACTION_DIST_INPUTS not in output:
        return
    inputs = output[Columns.ACTION_DIST_INPUTS]
    best = output[Columns.ACTIONS] = (
        module.get_inference_action_dist_cls().from_logits(inputs).to_deterministic().sample()
    )
    if Columns.ACTION_LOGP not in output:
        output[Columns.ACTION_LOGP] = module.get_exploration_action_dist_cls().from_logits(inputs).logp(best)


def _to_numpy(values: Any) -> Any:
    if type(values) is torch.Tensor and values.dtype is torch.float32:
        return values.numpy(force=True)
    return convert_to_numpy(values)


def _squash(action: Any, space: Any) -> Any:
    """The inverse of RLlib's ``unsquash_action``. Its ``normalize_action`` is not, for every Box."""
    if not (isinstance(space, Box) and space.is_bounded()):
        return action
    if np.issubdtype(space.dtype, np.integer):
        return action - space.low
    if space.dtype not in (np.float32, np.float64):
        return action
    half = space.high / 2 - space.low / 2
    return (action - (space.low + half)) / np.where(half > 0, half, 1)


def _log_probability(module: Any, extras: dict[str, Any], action: Any) -> Any:
    if Columns.ACTION_DIST_INPUTS not in extras:
        raise UnsupportedError(
            f"{type(module).__name__} gives its own action's log-probability, but no way to compute that of a "
            f"logged, applied or random action. Have it return Columns.ACTION_DIST_INPUTS too."
        )
    inputs, action = (
        convert_to_torch_tensor(tree.map_structure(lambda part: np.array([part]), value))
        for value in (extras[Columns.ACTION_DIST_INPUTS], action)
    )
    logp = module.get_exploration_action_dist_cls().from_logits(inputs).logp(action).detach().cpu().numpy()
    return np.full(np.shape(extras[Columns.ACTION_LOGP]), logp.item(), dtype=np.float32)[()]

"""Passes recorded steps through the algorithm's own connectors."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tree
from ray.rllib.connectors.learner import (
    AddColumnsFromEpisodesToTrainBatch,
    AddObservationsFromEpisodesToBatch,
    BatchIndividualItems,
)
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ..export.connectors import statistics
from .selection import Trajectory
from .trainee import Trainee


class Examples(NamedTuple):
    """What imitation needs of one trajectory. Each array has a row for each step."""

    columns: dict[str, Any]  # As a learner gets them: observations, actions, and whatever a connector adds.
    returns: Any
    imitated: Any  # False for a fallback.


def teach_filters(trajectories: Sequence[Trajectory], trainee: Trainee) -> None:
    """Show every observation to the filters and then freeze them, so that all steps are scaled alike."""
    for connector in trainee.filters:
        # One that is set not to learn keeps its statistics. If it has none yet, it gets them here, once and for all.
        agent_ids = {trajectory.agent_id for trajectory in trajectories}
        seen = sum(statistic.num_pushes for agent_id in agent_ids for statistic in statistics(connector, agent_id))
        if not seen:
            connector._update_stats = True
    if any(connector._update_stats for connector in trainee.filters):
        for trajectory in trajectories:
            as_sampled(trajectory, trainee)
    for connector in trainee.filters:
        connector._update_stats = False


def as_sampled(trajectory: Trajectory, trainee: Trainee) -> Any:
    """The episode that a runner would have made. Its connectors see each observation once, when it is the newest."""
    # A connector may edit these in place, which must reach neither the caller's episodes nor a second pass.
    observations, infos = copy.deepcopy((trajectory.observations, trajectory.infos))
    episode = SingleAgentEpisode(
        agent_id=trajectory.agent_id,
        observation_space=_of(trainee.observation_space, trajectory),
        action_space=_of(trainee.action_space, trajectory),
    )
    module = trainee.modules if trainee.multi_agent else trainee.modules[trajectory.module_id]
    shared: dict[str, Any] = {}

    def run_connectors() -> None:
        batch: dict[str, Any] = {}
        for connector in trainee.connectors:
            batch = connector(rl_module=module, batch=batch, episodes=[episode], explore=True, shared_data=shared)

    episode.add_env_reset(observations[0], infos[0])
    run_connectors()
    for t, action in enumerate(trajectory.actions):
        is_last = t == len(trajectory.actions) - 1
        episode.add_env_step(
            observations[t + 1],
            action,
            float(trajectory.rewards[t]),
            infos[t + 1],
            terminated=is_last and trajectory.terminated,
            truncated=is_last and not trajectory.terminated,
            # Sampled steps have this column. RLlib fails on a batch of sequences in which only some have it.
            extra_model_outputs={WEIGHTS_SEQ_NO: 0},
        )
        run_connectors()
    return episode


def as_examples(trajectory: Trajectory, episode: Any, trainee: Trainee) -> Examples:
    """``episode`` after the learner's connectors, which may stack frames or shape rewards."""
    episode = copy.deepcopy(episode)  # They may rewrite it, and would do so again in a replay buffer.
    episode.agent_id = None  # With it, they would look for the multi-agent episode that holds this one.
    episodes = [episode.to_numpy()]
    defaults = [
        AddObservationsFromEpisodesToBatch(as_learner_connector=True),
        AddColumnsFromEpisodesToTrainBatch(),
        BatchIndividualItems(),
    ]
    batch: dict[str, Any] = {}
    shared: dict[str, Any] = {}
    for connector in (*trainee.learner_connectors, *defaults):
        batch = connector(rl_module=trainee.modules, batch=batch, episodes=episodes, shared_data=shared)
    columns = batch.get(DEFAULT_MODULE_ID, batch)
    columns = {name: tree.map_structure(np.asarray, own) for name, own in columns.items() if name != Columns.INFOS}
    gamma = trainee.config.get_config_for_module(trajectory.module_id).gamma
    returns = discounted_returns(columns[Columns.REWARDS], gamma, trajectory.terminated)
    return Examples(columns, returns, ~trajectory.is_fallback)


def discounted_returns(rewards: Any, gamma: float, terminated: bool) -> Any:
    """For each step. An episode that was cut off is taken to go on earning as it did at its end.

    RLlib does not take a time limit for the end of the task either. Returns that fell to zero there would make the
    first updates blame the policy for the time limit.
    """
    following = 0.0
    if not terminated and gamma < 1:
        horizon = 1 / (1 - gamma)
        following = horizon * float(np.mean(rewards[-round(horizon) :]))
    returns = np.empty(len(rewards), np.float32)
    for t in reversed(range(len(rewards))):
        returns[t] = following = float(rewards[t]) + gamma * following
    return returns


def _of(space: Any, trajectory: Trajectory) -> Any:
    return space if trajectory.agent_id is None else space[trajectory.agent_id]

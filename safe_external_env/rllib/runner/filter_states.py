"""Rewrites the states of connectors, so that RLlib's merging of ``MeanStdFilter`` gives true statistics.

The trainer adds each remote runner's new observations to its own filter, and sends the result back. A runner's state
describes them in its "delta" fields, as how far the runner's mean and sum of squares have moved. But RLlib's
``RunningStat.update`` reads those fields as the mean and the sum of squares of the new observations alone. After the
first merge, that draws every mean towards zero.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.utils.filter import RunningStat


def for_merging(pipeline: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The env-to-module pipeline's ``state``, as the trainer's ``merge_states`` needs it."""
    if _merges_wrongly():
        state = _rewrite(pipeline, state, _describe_new_observations)
    # RLlib leaves out the connectors that have no state, and then pairs states with connectors by position. A filter
    # behind FlattenObservations would never be merged. So each connector up to the last with a state gets an entry.
    names = [type(connector).__name__ for connector in pipeline.connectors]
    while names and names[-1] not in state:
        names.pop()
    return {**{name: {} for name in names}, **state}


def with_nothing_new(pipeline: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A ``state`` that a runner is given. Its sender has counted all of it, so none may be merged a second time."""
    return _rewrite(pipeline, state, _clear_deltas)


def _rewrite(pipeline: Any, state: dict[str, Any], change: Callable[[RunningStat], None]) -> dict[str, Any]:
    """A copy of ``state``, with ``change`` made to the statistics of each agent's each leaf."""
    filter_names = {type(own).__name__ for own in pipeline.connectors if isinstance(own, MeanStdFilter)}
    state = dict(state)
    for name in filter_names & state.keys():
        by_agent = state[name] = dict(state[name])
        for agent_id, agent_state in by_agent.items():
            leaves = [RunningStat.from_state(own) for own in agent_state["running_stats"]]
            for leaf in leaves:
                change(leaf)
            by_agent[agent_id] = {**agent_state, "running_stats": [leaf.to_state() for leaf in leaves]}
    return state


def _describe_new_observations(stat: RunningStat) -> None:
    """Solve the formulas that combine two sets of observations for the second set."""
    total, new = stat.num_pushes, stat.num_pushes_delta
    if new == 0:
        return
    old_mean = stat.mean_array - stat.mean_delta_array
    between_means = stat.mean_delta_array * total / new
    squares_between = between_means**2 * (total - new) * new / total
    stat.mean_delta_array = np.asarray(old_mean + between_means)
    stat.sum_sq_diff_delta_array = np.asarray(np.maximum(stat.sum_sq_diff_delta_array - squares_between, 0))


def _clear_deltas(stat: RunningStat) -> None:
    stat.num_pushes_delta = 0
    stat.mean_delta_array = np.zeros_like(stat.mean_array)
    stat.sum_sq_diff_delta_array = np.zeros_like(stat.mean_array)


@functools.cache
def _merges_wrongly() -> bool:
    """Tried out, since on a Ray that has mended this, the correction would be the error."""
    trainer = RunningStat()
    trainer.push(np.array(10.0))
    runner = trainer.copy()
    _clear_deltas(runner)
    runner.push(np.array(20.0))
    trainer.update(runner)
    return not np.isclose(trainer.mean, 15.0)

"""What a save holds, in two parts, since a rollback takes back only the first.

- The *learned* part is RLlib's checkpoint, and the learner's variables that RLlib leaves out of it.
- The *experience* is the replay buffer, and the counts that go with its steps.
"""

from __future__ import annotations

import copy
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ray import cloudpickle
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_LEARNER_GROUP
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from . import replay_buffer

_VARIABLES_FILE, _COUNTS_FILE, _BUFFER_FILE = "learner_variables.pkl", "counts.pkl", "replay_buffer.pkl"

# Attributes of a learner, each a dict by module id.
_TENSORS = ("curr_log_alpha", "curr_kl_coeffs_per_module")  # SAC's temperature; PPO's and APPO's KL coefficient.
_ENTROPY_SCHEDULES = "entropy_coeff_schedulers_per_module"
_LAST_TARGET_UPDATES = ("last_update_ts_by_mid", "_last_update_ts_by_mid")  # DQN's and SAC's; APPO's.

_LEARNING_STARTS = "num_steps_sampled_before_learning_starts"  # A warm start lowers it by the steps that it brings.


def steps_of(algorithm: Any) -> int:
    return int(algorithm.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0))


def has_diverged(algorithm: Any) -> bool:
    return not on_learners(algorithm, _has_finite_parameters)


def save_learned(algorithm: Any, path: Path) -> None:
    algorithm.save_to_path(path)
    try:  # RLlib ignores the error of a remote learner, which writes this file last.
        _load(path / COMPONENT_LEARNER_GROUP / COMPONENT_LEARNER / "state.pkl")
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        raise OSError("the learner could not write its state") from None
    _dump(on_learners(algorithm, _variables_of), path / _VARIABLES_FILE)


def restore_learned(algorithm: Any, path: Path) -> None:
    """This sets the counts back too. Follow it with ``set_counts``."""
    algorithm.restore_from_path(path)
    on_learners(algorithm, partial(_set_variables, _load(path / _VARIABLES_FILE)))


def counts_of(algorithm: Any, given_config: Any) -> dict[str, Any]:
    return {
        "metrics": copy.deepcopy(algorithm.metrics.get_state()),
        "iteration": algorithm.iteration,
        "last_target_updates": on_learners(algorithm, _last_target_updates_of),
        "credit": getattr(given_config, _LEARNING_STARTS, 0) - getattr(algorithm.config, _LEARNING_STARTS, 0),
    }


def set_counts(algorithm: Any, given_config: Any, counts: dict[str, Any]) -> None:
    algorithm.metrics.set_state(counts["metrics"])
    algorithm._iteration = counts["iteration"]
    on_learners(algorithm, partial(_set_last_target_updates, counts["last_target_updates"]))
    if counts["credit"]:  # The config is frozen, hence vars().
        vars(algorithm.config)[_LEARNING_STARTS] = max(0, getattr(given_config, _LEARNING_STARTS) - counts["credit"])
    steps = {NUM_ENV_STEPS_SAMPLED_LIFETIME: steps_of(algorithm)}  # DQN's epsilon follows the runners' own count.
    algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.set_state(steps))


def save_experience(algorithm: Any, given_config: Any, result: dict[str, Any], path: Path) -> None:
    result = {key: value for key, value in result.items() if key != "config"}
    _dump({**counts_of(algorithm, given_config), "result": result}, path / _COUNTS_FILE)
    if algorithm.local_replay_buffer is not None:
        replay_buffer.write(algorithm.local_replay_buffer, path / _BUFFER_FILE)


def restore_experience(algorithm: Any, given_config: Any, path: Path) -> dict[str, Any]:
    """Returns the last result before that save."""
    counts = _load(path / _COUNTS_FILE)
    set_counts(algorithm, given_config, counts)
    if algorithm.local_replay_buffer is not None:
        replay_buffer.read_into(algorithm.local_replay_buffer, path / _BUFFER_FILE)
    return dict(counts["result"])


def on_learners(algorithm: Any, function: Any) -> Any:
    """Returns the first learner's result, and raises if any has failed, which RLlib would not."""
    outcomes = list(algorithm.learner_group.foreach_learner(function))
    for outcome in outcomes:
        if not outcome.ok:
            raise outcome.get()
    return outcomes[0].get()


def _has_finite_parameters(learner: Any) -> bool:
    """A module's other tensors may hold an infinite bound on purpose."""
    return all(weights.isfinite().all() for module in learner.module.values() for weights in module.parameters())


def _variables_of(learner: Any) -> dict[str, dict[str, Any]]:
    variables = {
        name: {module_id: getattr(learner, name)[module_id].tolist() for module_id in learner.module.keys()}  # noqa: SIM118
        for name in _TENSORS
        if hasattr(learner, name)
    }
    variables[_ENTROPY_SCHEDULES] = {
        module_id: float(schedule.get_current_value())
        for module_id, schedule in getattr(learner, _ENTROPY_SCHEDULES, {}).items()
        if schedule.use_schedule
    }
    return variables


def _set_variables(variables: dict[str, dict[str, Any]], learner: Any) -> None:
    for name in _TENSORS:
        for module_id, value in variables.get(name, {}).items():  # In place, since an optimizer holds the temperature.
            getattr(learner, name)[module_id].data.copy_(torch.tensor(value))
    for module_id, value in variables[_ENTROPY_SCHEDULES].items():
        schedule = getattr(learner, _ENTROPY_SCHEDULES)[module_id]
        if schedule.use_schedule:
            schedule.get_current_value().data.fill_(value)


def _last_target_updates_of(learner: Any) -> dict[str, int]:
    return {key: step for name in _LAST_TARGET_UPDATES for key, step in getattr(learner, name, {}).items()}


def _set_last_target_updates(steps: dict[str, int], learner: Any) -> None:
    for name in _LAST_TARGET_UPDATES:
        getattr(learner, name, {}).update(steps)


def _dump(value: Any, path: Path) -> None:
    path.write_bytes(cloudpickle.dumps(value))


def _load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())

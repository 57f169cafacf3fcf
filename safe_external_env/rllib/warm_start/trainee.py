"""The algorithm that is warm-started: copies of the parts that learn, and the way to put them back."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import Any

import tree
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.module_to_env import ModuleToAgentUnmapping
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_LEARNER, COMPONENT_RL_MODULE
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...errors import UnsupportedError
from .. import rollback
from ..export import connectors

_SERVED = ("PPO", "APPO", "IMPALA", "SAC", "DQN")
_SEVERAL_AGENTS = (
    "With several agents, warm_start serves PPO, APPO and IMPALA, with FlattenObservations and MeanStdFilter"
)

logger = logging.getLogger("safe_external_env")


class Trainee:
    """Only ``fill_buffer`` and ``publish`` change the algorithm.

    Attributes:
        observation_space, action_space: As the runners' connectors take them; with several agents, by agent id.
        connectors: Copies of the env-to-module connectors that are not RLlib's defaults.
        filters: The ``MeanStdFilter``s among them.
        learner_connectors: New instances of the user's learner connectors.
        modules: A copy of the learner's ``MultiRLModule``, on the CPU.
    """

    def __init__(self, algorithm: Any) -> None:
        self.name = _served_name(algorithm)
        self._algorithm = algorithm
        self.config = algorithm.config
        self.buffer = algorithm.local_replay_buffer if self.name in ("SAC", "DQN") else None
        self.has_policy_network = self.name != "DQN"

        env_to_module, module_to_env = _pipelines(algorithm)
        self.observation_space = env_to_module.input_observation_space
        self.action_space = env_to_module.input_action_space
        self.connectors = connectors.added_by_user(env_to_module)
        self.filters = [connector for connector in self.connectors if isinstance(connector, MeanStdFilter)]
        self.scaling_mode = connectors.scaling_mode(module_to_env)
        self.multi_agent = any(isinstance(own, ModuleToAgentUnmapping) for own in module_to_env.connectors)
        self.learner_connectors = _users_learner_connectors(self.config)
        if self.multi_agent:
            self._check_several_agents()
        for connector in connectors.added_by_user(module_to_env):
            logger.warning(
                "warm_start cannot run the connector %s backwards, so it takes the recorded actions for the policy's "
                "own. If that connector changes actions, the policy will not act as the recording does.",
                type(connector).__name__,
            )

        self.modules = self.config.get_multi_rl_module_spec(spaces=algorithm.spaces, inference_only=False).build()
        for module in self.modules.values():
            if self.name == "SAC" and module.model_config.get("use_lstm") and not module.is_stateful():
                raise UnsupportedError(
                    "RLlib's SAC keeps no recurrent state, so neither warm_start nor train() can use its LSTM. Drop "
                    "use_lstm, or use PPO, APPO, IMPALA or DQN."
                )
            if isinstance(module, TargetNetworkAPI):
                module.make_target_networks()
        rollback.finish_updates(algorithm)
        self.modules.set_state(algorithm.learner_group.get_weights())

    def trains(self, module_id: str) -> bool:
        trained = self.config.policies_to_train
        if callable(trained):
            return bool(trained(module_id, None))
        return trained is None or module_id in trained

    def temperature(self, module_id: str) -> float:
        """SAC's alpha."""
        [alpha, *_] = self._algorithm.learner_group.foreach_learner(
            lambda learner: learner.curr_log_alpha[module_id].exp().item()
        )
        return float(alpha.get())

    def check_room_for(self, steps: int) -> None:
        if self.buffer is not None and steps > self.buffer.capacity:
            raise ValueError(
                f"The episodes have {steps} steps, and the replay buffer holds {self.buffer.capacity}. Pass fewer, or "
                'raise its size: config.training(replay_buffer_config={"capacity": ...}).'
            )

    def fill_buffer(self, episodes: Sequence[Any]) -> None:
        assert self.buffer is not None
        for episode in episodes:
            self.buffer.add(episode.to_numpy() if self.config.episodes_to_numpy else episode)
        # RLlib compares this setting with the steps that it has sampled. To raise that count instead would also move
        # every schedule and stopping rule. The config is frozen, hence vars().
        left = self.config.num_steps_sampled_before_learning_starts - sum(map(len, episodes))
        vars(self.config)["num_steps_sampled_before_learning_starts"] = max(0, left)

    def publish(self, module_ids: Sequence[str]) -> None:
        """Give the filters, and these modules' weights, to the learners and to every runner. Returns once they have."""
        algorithm = self._algorithm
        for connector in self.filters:
            _mark_as_shared(connector)
        filters = {type(connector).__name__: connector.get_state() for connector in self.filters}
        state: dict[str, Any] = {COMPONENT_ENV_TO_MODULE_CONNECTOR: filters}
        if algorithm.env_runner is None:
            algorithm.env_to_module_connector.set_state(filters)
        if module_ids:
            state[COMPONENT_RL_MODULE] = self.modules.get_state(inference_only=True)
            state[WEIGHTS_SEQ_NO] = self._newest_version() + 1  # Weights that are not newer are ignored.
        # The runners come first, so that no action pairs the new weights with the old filters. RLlib's sync_weights
        # does not wait, and skips a runner that is busy.
        for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
            if group is not None:
                group.foreach_env_runner(lambda runner: runner.set_state(state))
        if module_ids:
            weights = {module_id: self.modules[module_id].get_state() for module_id in module_ids}
            algorithm.learner_group.set_state(
                {COMPONENT_LEARNER: {COMPONENT_RL_MODULE: weights, WEIGHTS_SEQ_NO: state[WEIGHTS_SEQ_NO]}}
            )

    def _newest_version(self) -> int:
        """After a restore, the version of one of RLlib's own runners may be ahead of the learner's."""
        runners = self._algorithm.env_runner_group.foreach_env_runner(lambda runner: runner._weights_seq_no)
        return int(max(rollback.weights_version(self._algorithm), *runners))

    def _check_several_agents(self) -> None:
        if self.buffer is not None:
            raise UnsupportedError(f"{_SEVERAL_AGENTS}. It cannot fill the replay buffer of {self.name}.")
        others = [own for own in self.connectors if type(own) not in (connectors.FLATTEN, MeanStdFilter)]
        for connector in (*others, *self.learner_connectors):
            raise UnsupportedError(
                f"{_SEVERAL_AGENTS}. Move the work of the connector {type(connector).__name__} into the env."
            )


def _served_name(algorithm: Any) -> str:
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"warm_start needs an algorithm, as config.build_algo() returns it, but got {algorithm!r}.")
    # The nearest of RLlib's own classes: CQL and TQC, for example, derive from SAC but have other networks.
    name = next(cls.__name__ for cls in type(algorithm).__mro__ if cls.__module__.startswith("ray.rllib."))
    if name not in _SERVED:
        raise UnsupportedError(f"warm_start does not serve {name}. Use one of {', '.join(_SERVED)}.")
    if not algorithm.config.enable_env_runner_and_connector_v2:
        raise UnsupportedError("warm_start needs RLlib's new API stack. Drop config.api_stack(...).")
    return name


def _pipelines(algorithm: Any) -> tuple[Any, Any]:
    """Copies of a runner's two. The algorithm's own lack the flattening that our runners add."""

    def pipelines_of(runner: Any) -> tuple[Any, Any]:
        return runner._env_to_module, runner._module_to_env

    if algorithm.env_runner is not None:
        return copy.deepcopy(pipelines_of(algorithm.env_runner))
    group = algorithm.env_runner_group
    [(env_to_module, module_to_env)] = group.foreach_env_runner(
        pipelines_of, remote_worker_ids=group.healthy_worker_ids()[:1]
    )
    return copy.deepcopy((env_to_module, module_to_env))  # Arrays from another process are read-only.


def _users_learner_connectors(config: Any) -> list[Any]:
    config = config.copy(copy_frozen=False)
    config.add_default_connectors_to_learner_pipeline = False
    # Each algorithm's override adds those that its own loss needs. A learner passes no spaces either.
    return list(AlgorithmConfig.build_learner_connector(config, None, None).connectors)


def _mark_as_shared(connector: Any) -> None:
    """RLlib merges what each runner's filter lists as new. The recording would be counted again for each runner."""
    for own in connector._filters.values():
        for statistic in tree.flatten(own.running_stats):
            statistic.num_pushes_delta = 0
            statistic.mean_delta_array[...] = 0
            statistic.sum_sq_diff_delta_array[...] = 0

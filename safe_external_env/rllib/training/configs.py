"""Where the env runs: on runners of its own, or on rigs that connect to a server in the trainer's process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.tune import register_env

from ...errors import UnsupportedError
from ...samplers.interface import PRIVATE_NAME, handle_of

_SERVER = "safe_external_env-server"
_NICENESS = "RAY_worker_niceness"


def check(config: Any) -> None:
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(f"train needs an algorithm's config, such as PPOConfig().environment(Env), but got {config!r}.")
    if not (config.enable_env_runner_and_connector_v2 and config.enable_rl_module_and_learner):
        raise UnsupportedError("train needs RLlib's new API stack. Drop config.api_stack(...).")
    if config.is_offline:
        raise UnsupportedError("train learns from an env. Drop offline_data(input_=...), or use RLlib's own loop.")


def with_drivers(config: Any, drivers: int) -> Any:
    """Even one driver gets a remote runner. Only a built env tells if it is realtime, and that may open a device."""
    if config.env is None:
        raise ValueError("The config has no env. Add config.environment(YourEnv), or pass listen= for rigs to connect.")
    return _with_runners(config, drivers)


def with_server(config: Any, make_server: Callable[..., Any]) -> Any:
    """``make_server`` is given the spaces and the agents of the config's env."""
    if config.evaluation_interval and (config.evaluation_config or {}).get("env") is None:
        raise ValueError(
            "With listen, RLlib's evaluation would need a second server. Drop evaluation_interval, and have the rig "
            "start some episodes with training_enabled=False and explore=False; or put a simulated env in "
            "evaluation_config={'env': ...}."
        )
    register_env(_SERVER, partial(_server, make_server, _description_of_env(config)))
    return _with_runners(config, 0).environment(_SERVER)


def build(config: Any, given_config: Any) -> Any:
    remote = config.num_env_runners + config.evaluation_num_env_runners + config.num_learners
    if not ray.is_initialized():  # RLlib would start it too, even with no remote runner.
        with _drivers_at_full_priority():
            ray.init(include_dashboard=False)
    if config.num_env_runners and remote > ray.cluster_resources().get("CPU", 0):
        config.env_runners(num_cpus_per_env_runner=0)  # Or Ray would wait for ever for a core for each.
    if getattr(config, "logger_config", True) is None:
        # Older Rays write each result to ~/ray_results too, and a full disk there would end the training.
        config.debugging(logger_config={"type": "ray.tune.logger.NoopLogger"})
    algorithm = config.build_algo()
    # No other program knows the server's name, so a checkpoint names the user's env.
    saved = algorithm.config.copy(copy_frozen=False)
    saved.env = given_config.env
    algorithm.get_ctor_args_and_kwargs = lambda: ((saved.get_state(),), {})
    return algorithm


@contextlib.contextmanager
def _drivers_at_full_priority() -> Iterator[None]:
    """By default Ray lowers the priority of its workers, and the learner would then hold up a control loop."""
    is_unset = _NICENESS not in os.environ
    os.environ.setdefault(_NICENESS, "0")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[_NICENESS]


def _with_runners(config: Any, remote_runners: int) -> Any:
    """The local runner holds the filters that are saved. Beside remote runners it builds no env."""
    return config.copy(copy_frozen=False).env_runners(
        num_env_runners=remote_runners,
        num_envs_per_env_runner=1,
        create_local_env_runner=True,
        create_env_on_local_worker=False,
    )


def _server(make_server: Callable[..., Any], description: dict[str, Any], context: Any) -> Any:
    return make_server(**description)


def _description_of_env(config: Any) -> dict[str, Any]:
    """The env is built once, as RLlib would, and never started. If the config has the spaces, it is not even built."""
    if config.observation_space is not None and config.action_space is not None:
        spaces = {"action_space": config.action_space, "observation_space": config.observation_space}
        return {**spaces, "multi_agent": config.is_multi_agent, "possible_agents": None}
    if config.env is None:
        raise ValueError(
            "listen needs the rig's spaces. Add config.environment(YourEnv), or "
            "config.environment(observation_space=..., action_space=...)."
        )
    _, create = Algorithm._get_env_id_and_creator(config.env, config)
    env = create(EnvContext(config.env_config, worker_index=0, num_workers=0))
    handle = handle_of(env) if PRIVATE_NAME in vars(env) else None
    try:
        spaces = {
            name: getattr(config, name) if getattr(env, name) is None else getattr(env, name)
            for name in ("action_space", "observation_space")
        }
        agents = getattr(env, "possible_agents", None)
        multi_agent = handle.schema.multi_agent if handle else config.is_multi_agent
        return {**spaces, "multi_agent": multi_agent, "possible_agents": list(agents) if agents else None}
    finally:
        (handle.supervisor.close_env if handle else env.close)()

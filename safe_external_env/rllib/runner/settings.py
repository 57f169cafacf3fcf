"""Refuses, when the algorithm is built, each setting of the config that our runners would not honour."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from ...errors import UnsupportedError
from .. import callers
from .offline_output import rllibs_writer

#: The stock runner's methods that ours replace. A setting that only the others read works by inheritance.
REPLACED = ("_sample", "make_env", "get_metrics", "stop")

#: The stock runner's private methods without which ours cannot sample, or count steps and returns.
_NEEDED = ("_sample", "_increase_sampled_metrics", "_log_episode_metrics")

#: What the replaced methods, RLlib's offline writer and the choice of a runner's class read from the config.
REVIEWED = frozenset(
    {
        # Honoured by our own code, or refused by it with a reason.
        *("callbacks_on_environment_created", "count_steps_by", "enable_env_runner_and_connector_v2", "env"),
        *("action_space", "policy_mapping_fn"),
        *("env_config", "episode_lookback_horizon", "episodes_to_numpy", "metrics_num_episodes_for_smoothing"),
        *("num_env_runners", "num_envs_per_env_runner", "remote_worker_envs", "restart_failed_sub_environments"),
        *("output", "output_compress_columns", "output_filesystem", "output_filesystem_kwargs"),
        *("output_max_rows_per_file", "output_write_episodes", "output_write_method"),
        *("output_write_method_kwargs", "output_write_remaining_data"),
        # Honoured by RLlib for any runner.
        *("create_env_on_local_worker", "custom_resources_per_env_runner", "env_runner_cls"),
        *("ignore_env_runner_failures", "max_num_env_runner_restarts", "max_requests_in_flight_per_env_runner"),
        *("num_cpus_per_env_runner", "num_gpus_per_env_runner", "restart_failed_env_runners"),
        # Nothing to decide: there is one env, which has a thread of its own and checks each call.
        *("disable_env_checking", "gym_env_vectorize_mode"),
    }
)


def check(config: Any, runner: type, stock: type, multi_agent: bool, ignored: Collection[str]) -> None:
    name = runner.__name__
    for method in _NEEDED:
        if not hasattr(stock, method):
            raise UnsupportedError(
                f"{name} needs {stock.__name__}.{method}, which this version of Ray has moved. Upgrade "
                "safe_external_env, or install an earlier Ray."
            )
    if not config.enable_env_runner_and_connector_v2:
        raise UnsupportedError(f"{name} is for RLlib's new API stack. On the old one, drop env_runner_cls.")
    if config.is_multi_agent and not multi_agent:
        raise UnsupportedError(
            "The config is multi-agent. Use config.env_runners(env_runner_cls=ExternalMultiAgentEnvRunner)."
        )
    if config.num_envs_per_env_runner != 1:
        raise ValueError(
            "An external env runs concurrent episodes itself, so a runner holds one. Set "
            "config.env_runners(num_envs_per_env_runner=1), and open more episodes or add runners."
        )
    if config.output and multi_agent:
        raise UnsupportedError(
            "RLlib has no format for recording several agents. Drop config.offline_data(output=...), and save "
            "the episodes in a callback: config.callbacks(on_sample_end=...)."
        )
    defaults = vars(AlgorithmConfig())
    for setting in sorted(unreviewed(stock).difference(ignored)):
        if vars(config)[setting] != defaults[setting]:
            raise UnsupportedError(
                f"{stock.__name__} reads config.{setting} on this version of Ray, and {name} does not know that "
                "setting. Leave it at its default, or upgrade safe_external_env. To run without its effect, "
                f"subclass the runner with: ignored_settings = {{{setting!r}}}"
            )


def unreviewed(stock: type) -> set[str]:
    """The settings that the installed Ray reads in code that our runners do not run, and that are new to us."""
    names = callers.names_read_by(stock, REPLACED, follow_calls=True)
    writer = rllibs_writer()
    if writer is not None:
        names |= callers.names_read_by(writer, vars(writer))
    names |= callers.names_read_by(EnvRunnerGroup, ["__init__"])
    return names.intersection(vars(AlgorithmConfig())) - REVIEWED

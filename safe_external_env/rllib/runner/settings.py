"""The settings of a config that our runners would not honour."""

from __future__ import annotations

from typing import Any

from . import offline_output

#: The stock runner's private methods without which ours cannot sample, or count steps and returns.
_NEEDED = ("_sample", "_increase_sampled_metrics", "_log_episode_metrics")


def obstacle(config: Any, stock: type, multi_agent: bool) -> str | None:
    """Why a runner of ours that derives from ``stock`` cannot serve under this config, and the remedy."""
    for method in _NEEDED:
        if not hasattr(stock, method):
            return f"this version of Ray has moved {stock.__name__}.{method}. Upgrade safe_external_env"
    if not config.enable_env_runner_and_connector_v2:
        return "it is for RLlib's new API stack. On the old one, drop env_runner_cls"
    if config.is_multi_agent and not multi_agent:
        return "the config is multi-agent. Drop env_runner_cls"
    if config.num_envs_per_env_runner != 1:
        return "num_envs_per_env_runner is not 1. Set it to 1, and open more episodes or add runners"
    if config.output and multi_agent:
        return (
            "RLlib has no format for recording several agents. Drop config.offline_data(output=...), and save "
            "the episodes in a callback: config.callbacks(on_sample_end=...)"
        )
    return offline_output.obstacle(config) if config.output else None

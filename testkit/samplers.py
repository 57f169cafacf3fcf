"""Configs that mean the same on every supported Ray, and RLlib's three real samplers behind one interface."""

import contextlib
import importlib.util
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest

HAS_RAY = importlib.util.find_spec("ray") is not None
if HAS_RAY:
    from safe_external_env.rllib.versions import HAS_NEW_STACK_BY_DEFAULT, HAS_RUNNER, RAY
else:  # Then there is no sampler to list, and the module still imports.
    HAS_NEW_STACK_BY_DEFAULT, HAS_RUNNER, RAY = False, False, ()

needs_ray = pytest.mark.skipif(not HAS_RAY, reason="Ray is not installed")
needs_face = pytest.mark.skipif(not HAS_NEW_STACK_BY_DEFAULT, reason="RLlib's stock runner is not the default")
needs_runner = pytest.mark.skipif(not HAS_RUNNER, reason="this Ray is too old for ExternalEnvRunner")

BASE_ENVS = ["base_env", *(["base_env without connectors"] if (2, 3) <= RAY < (2, 39) else [])] if HAS_RAY else []
CONCURRENT = [*BASE_ENVS, *(["runner"] if HAS_RUNNER else [])]
ALL = [*(["face"] if HAS_NEW_STACK_BY_DEFAULT else []), *CONCURRENT]

_NAMES = {
    "runners": ("num_env_runners", "num_rollout_workers"),
    "minibatch": ("minibatch_size", "sgd_minibatch_size"),
    "epochs": ("num_epochs", "num_sgd_iter"),
}


def configure(sampler, env=None, algorithm=None, policies=None, mapping=None, hidden=(16,), **settings):
    """A small config. ``env`` is the env's class, or a function that builds one."""
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = algorithm or PPOConfig
    config = algorithm().framework("torch")
    if sampler.startswith("base_env"):
        if RAY >= (2, 38):
            config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
            if algorithm.__name__ == "DQNConfig":
                config.replay_buffer_config["type"] = "MultiAgentPrioritizedReplayBuffer"
                config.replay_buffer_config.update(prioritized_replay_eps=1e-6, replay_sequence_length=1)
        if sampler != "base_env":
            config.enable_connectors = False
        if hidden:
            config.model["fcnet_hiddens"] = list(hidden)
    elif hidden:
        config.rl_module(model_config={"fcnet_hiddens": list(hidden)})
    if sampler == "face" and HAS_RUNNER:  # RLlib's class is the off switch.
        from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

        config.env_runners(env_runner_cls=SingleAgentEnvRunner)
    if policies:
        first = next(iter(policies))
        config.multi_agent(policies=policies, policy_mapping_fn=lambda a, *_, **__: mapping(a) if mapping else first)
    config.env = env
    small = {"train_batch_size": 64, "minibatch": 32, "epochs": 1} if algorithm is PPOConfig else {}
    for name, value in {"runners": 0, **small, **settings}.items():
        names = [known for known in _NAMES.get(name, (name,)) if known in vars(config)]
        assert names, name
        for known in names if name in ("minibatch", "epochs") and RAY < (2, 38) else names[:1]:
            setattr(config, known, value)
    return config


@contextlib.contextmanager
def built(config):
    if callable(config.env) and not isinstance(config.env, type):
        from ray.tune import register_env

        register_env("under-test", config.env)
        config.env = "under-test"
    algorithm = (getattr(config, "build_algo", None) or config.build)()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def steps_sampled(result):
    return result.get("num_env_steps_sampled_lifetime") or result["num_env_steps_sampled"]


def mean_return(result):
    result = result.get("env_runners", result)
    return result.get("episode_return_mean", result.get("episode_reward_mean", np.nan))


@contextlib.contextmanager
def sampling(sampler, env, config=None, wrap=lambda env: env, **settings):
    """The sampler on this very env, with no algorithm around it."""
    config = config or configure(sampler, **settings)
    try:
        if sampler.startswith("base_env"):
            from ray.rllib.algorithms.ppo import PPOTorchPolicy
            from ray.rllib.evaluation.rollout_worker import RolloutWorker

            worker = RolloutWorker(env_creator=lambda _: wrap(env), config=config, default_policy_class=PPOTorchPolicy)
        else:
            from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

            # Some Rays take only a class.
            config.env = type("Creator", (), {"__new__": lambda cls, context: wrap(env)})
            worker = chosen_runner(config) if sampler == "runner" else SingleAgentEnvRunner(config=config)
        try:
            yield worker
        finally:
            worker.stop()
    finally:
        env._safe_external_env.supervisor.close_env()


def chosen_runner(config):
    """The runner that RLlib builds for an algorithm with this config. Unlike its constructor, this starts no Ray."""
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    with mock.patch("ray.put"):
        return EnvRunnerGroup(config=config).local_env_runner


class Row(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
    info: dict


def rows(sample):
    """A sample of either API stack, as transitions."""
    if isinstance(sample, list):
        agents = [a for e in sample for a in (e.agent_episodes.values() if hasattr(e, "agent_episodes") else [e])]
        return [row for agent in agents for row in _episode_rows(agent)]
    batches = sample.policy_batches.values() if hasattr(sample, "policy_batches") else [sample]
    return [row for batch in batches for row in _batch_rows(batch)]


def _episode_rows(episode):
    for t in range(len(episode)):
        last = t == len(episode) - 1
        yield Row(
            plain(episode.get_observations(t)),
            plain(episode.get_actions(t)),
            float(episode.get_rewards(t)),
            plain(episode.get_observations(t + 1)),
            bool(last and episode.is_terminated),
            bool(last and episode.is_truncated),
            dict(episode.get_infos(t + 1)),
        )


def _batch_rows(batch):
    for t in range(len(batch["rewards"])):
        info = batch["infos"][t]
        if RAY >= (2, 3):
            terminated, truncated = batch["terminateds"][t], batch["truncateds"][t]
        else:
            truncated = info.get("TimeLimit.truncated", False)
            terminated = batch["dones"][t] and not truncated
        yield Row(
            plain(batch["obs"][t]),
            plain(batch["actions"][t]),
            float(batch["rewards"][t]),
            plain(batch["new_obs"][t]),
            bool(terminated),
            bool(truncated and not terminated),
            info,
        )


def plain(value):
    """The same nesting, with lists for arrays."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return np.asarray(value).tolist()

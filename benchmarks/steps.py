"""The time of a sampled step with PPO's default model, beside RLlib's stock runner on a native env."""

import contextlib

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from safe_external_env import ExternalEnvRunner, SafeExternalEnv

from .side_by_side import race, report

LENGTH = 200
OBSERVATIONS = gymnasium.spaces.Box(-10, 10, (4,), np.float32)
DISCRETE, BOX = gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(-1, 1, (1,), np.float32)


def observe(t):
    return np.full(4, t / LENGTH, np.float32)


class Native(gymnasium.Env):
    def __init__(self, config):
        self.action_space, self.observation_space = config["actions"], OBSERVATIONS

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return observe(0), {}

    def step(self, action):
        self.t += 1
        return observe(self.t), 1.0, self.t == LENGTH, False, {}


class External(SafeExternalEnv):
    def __init__(self, config):
        self.width = config["width"]
        super().__init__(config["actions"], OBSERVATIONS)

    def run(self):
        while True:
            ids = [self.start_episode() for _ in range(self.width)]
            for t in range(LENGTH):
                if self.width == 1:
                    self.get_action(ids[0], observe(t))
                else:
                    self.get_actions({episode_id: observe(t) for episode_id in ids})
                for episode_id in ids:
                    self.log_returns(episode_id, 1.0)
            for episode_id in ids:
                self.end_episode(episode_id, observe(LENGTH))


def sampler(stack, runner_class, env, width=1, actions=DISCRETE, **settings):
    config = PPOConfig().environment(env, env_config={"width": width, "actions": actions})
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=width if env is Native else 1, **settings)
    runner = runner_class(config=config)
    stack.callback(runner.stop)

    def work():
        steps = sum(map(len, runner.sample(num_timesteps=400 if width == 1 else 3200)))
        runner.get_metrics()
        return steps

    return work


def numpy_network():
    """The floor: the same layers, with no framework."""
    layers = [np.ones(shape, np.float32) / 256 for shape in ((4, 256), (256, 256), (256, 2))]

    def work():
        for t in range(400):
            hidden = np.tanh(np.tanh(observe(t) @ layers[0]) @ layers[1])
            (hidden @ layers[2]).argmax()
        return 400

    return work


def torch_network(stack):
    """The module's forward pass alone, which no runner can avoid."""
    config = PPOConfig().environment(Native, env_config={"actions": DISCRETE})
    runner = SingleAgentEnvRunner(config=config.env_runners(num_env_runners=0))
    stack.callback(runner.stop)
    module = runner.module.eval()

    def work():
        for t in range(400):
            module._forward_exploration({"obs": torch.from_numpy(observe(t)[None])})
        return 400

    return work


def main():
    filtered = {"env_to_module_connector": lambda env, spaces, device: MeanStdFilter()}
    with contextlib.ExitStack() as stack:
        times = race(
            {
                "stock": sampler(stack, SingleAgentEnvRunner, Native),
                "face": sampler(stack, SingleAgentEnvRunner, External),
                "runner": sampler(stack, ExternalEnvRunner, External),
                "PyTorch": torch_network(stack),
                "NumPy": numpy_network(),
                "stock, Box action": sampler(stack, SingleAgentEnvRunner, Native, actions=BOX),
                "runner, Box action": sampler(stack, ExternalEnvRunner, External, actions=BOX),
                "stock, filter": sampler(stack, SingleAgentEnvRunner, Native, **filtered),
                "runner, filter": sampler(stack, ExternalEnvRunner, External, **filtered),
                "stock, 64 envs": sampler(stack, SingleAgentEnvRunner, Native, 64),
                "runner, 64 episodes": sampler(stack, ExternalEnvRunner, External, 64),
            },
            rounds=15,
        )
    report(times, "face", "stock", 1.5)
    report(times, "runner", "stock", 0.4)
    report(times, "runner, Box action", "stock, Box action", 0.4)
    report(times, "runner, filter", "stock, filter")
    report(times, "runner, 64 episodes", "stock, 64 envs", 1)
    report(times, "PyTorch", "stock")
    report(times, "NumPy", "stock")


if __name__ == "__main__":
    main()

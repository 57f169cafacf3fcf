"""The time of a sampled step with PPO's default model, beside RLlib's stock runner on a native env."""

import argparse
import contextlib
import os
import time
from unittest import mock

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from safe_external_env import ExternalEnvRunner, SafeExternalEnv

from . import steps_build
from .side_by_side import race, report

BUILD_HELP = "instead, the time and memory of build_algo(), beside those at a commit (by default, release 0.3.0)"
LENGTH, STEPS = 200, 1000  # Of an episode, and of a batch.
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


class Connectors(ExternalEnvRunner):
    """As for a user without the extra."""

    use_snapshots = False


def swap_alone(config):
    """The runner that RLlib builds when the config names none. Sampling needs no cluster."""
    with mock.patch("ray.put"):
        return EnvRunnerGroup(config=config).local_env_runner


def swap_alone_without_onnx(config):
    with mock.patch.dict(os.environ, SAFE_EXTERNAL_ENV_SNAPSHOTS="0"):
        return swap_alone(config)


def sampler(stack, runner_class, env, width=1, actions=DISCRETE, model=None, **settings):
    config = PPOConfig().environment(env, env_config={"width": width, "actions": actions})
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=width if env is Native else 1, **settings)
    runner = runner_class(config=config.rl_module(model_config=model or {}))
    stack.callback(runner.stop)

    def work():
        steps = sum(map(len, runner.sample(num_timesteps=STEPS if width == 1 else 100 * width)))
        metrics = runner.get_metrics()
        assert runner_class is not ExternalEnvRunner or "no_snapshot" not in metrics["external_env"]
        return steps

    work.runner = runner
    return work


def bare_network(runner):
    """The limit: ONNX Runtime's call, with nothing around it."""
    session = runner._snapshots._exporter.snapshot().network._session
    feed = {own.name: np.zeros([1, *own.shape[1:]], np.float32) for own in session.get_inputs()}
    outputs = [own.name for own in session.get_outputs()]

    def work():
        for _ in range(STEPS):
            session.run(outputs, feed)
        return STEPS

    return work


ROWS = {  # The settings, and the snapshot's target.
    "Discrete": ({}, 0.1),
    "Box": ({"actions": BOX}, 0.1),
    "filter": ({"env_to_module_connector": lambda env, spaces, device: MeanStdFilter()}, 0.15),
    "64 episodes": ({"width": 64}, 0.35),
    "LSTM": ({"model": {"use_lstm": True}}, None),
}
TARGETS = {"Gymnasium env": 1.5, "the swap alone": 0.5, "the swap alone, with onnx": 0.2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"some of {list(ROWS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it leaves out waits")
    parser.add_argument("--build", metavar="COMMIT", nargs="?", const="5069b8b", help=BUILD_HELP)
    options = parser.parse_args()
    if options.build:
        return steps_build.compare(options.build, options.rounds)
    torch.set_num_threads(1)
    for row in options.rows:
        settings, target = ROWS[row]
        with contextlib.ExitStack() as stack:
            contenders = {
                "stock": sampler(stack, SingleAgentEnvRunner, Native, **settings),
                "snapshot": sampler(stack, ExternalEnvRunner, External, **settings),
                "connectors": sampler(stack, Connectors, External, **settings),
            }
            if row in ("Discrete", "LSTM"):
                contenders["ONNX Runtime alone"] = bare_network(contenders["snapshot"].runner)
            if row == "Discrete":
                contenders["Gymnasium env"] = sampler(stack, SingleAgentEnvRunner, External)
                contenders["the swap alone"] = sampler(stack, swap_alone_without_onnx, External)
                contenders["the swap alone, with onnx"] = sampler(stack, swap_alone, External)
            times = race(contenders, options.rounds, time.process_time if options.cpu_time else time.perf_counter)
        print(f"--- {row}")
        for name in list(contenders)[1:]:
            report(times, name, "stock", {"snapshot": target, **TARGETS}.get(name))


if __name__ == "__main__":
    main()

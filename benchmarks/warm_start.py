"""The steps on the rig, demonstrations included, that training needs with a warm start and from scratch.

The examples' rigs are simulated here step by step, with no wall clock. After each update the policy's best actions are
tried on fixed starts, in steps that are not counted. The goal is that this gives 95% of the demonstrator's return.
Figures are medians, followed by each seed's; inf is a run that gave up.
"""

import argparse
import logging
import math
import statistics
import tempfile
from typing import NamedTuple

import gymnasium
import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Dict, flatten
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from examples.pendulum_simulation import advance
from safe_external_env import SafeExternalEnv, play, warm_start
from testkit.samplers import built, steps_sampled

GOAL = 0.95
TRIALS = 10
FIRST_ITERATIONS = 3  # For PPO, each is one update.


class CartPole:
    """Gymnasium's, cut at 200 steps."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), Box(-np.inf, np.inf, (4,), np.float32)
    steps, give_up = 200, 15_000
    demonstrations, demonstration_steps = 3, 200

    def __init__(self, random):
        self.cart = gymnasium.make("CartPole-v1").unwrapped
        self.observation = self.cart.reset(seed=int(random.integers(2**31)))[0]

    def step(self, action):
        """The action that was applied, the reward, and whether the episode is over."""
        self.observation, reward, terminated, _, _ = self.cart.step(int(action))
        return action, reward, terminated

    @staticmethod
    def demonstrator(observation):
        return int(np.dot(observation, [0.1, 0.3, 3, 1]) > 0)

    @staticmethod
    def poor_demonstrator(observation):
        return int(observation[2] > 0)

    @staticmethod
    def config():
        config = PPOConfig().rl_module(model_config={"fcnet_hiddens": [32, 32]})
        config.training(train_batch_size_per_learner=1000, minibatch_size=125, num_epochs=6)
        return config.training(lr=1e-3, vf_loss_coeff=0.01)


class Pendulum:
    """The physics, reward and settings of examples/pendulum_rig.py."""

    action_space, observation_space = Box(-1, 1, (1,), np.float32), Box(-20, 20, (3,), np.float32)
    steps, give_up = 500, 15_000
    demonstrations, demonstration_steps = 5, 100

    def __init__(self, random):
        self.angle, self.velocity, self.target = random.uniform(-0.03, 0.03), 0.0, random.uniform(-0.05, 0.05)

    @property
    def observation(self):
        return np.float32([self.angle / 0.1, self.target / 0.1, self.velocity / 0.3])

    def step(self, action):
        for _ in range(5):
            self.angle, self.velocity = advance(self.angle, self.velocity, float(action[0]), 0.002)
        return action, 1 - abs(self.angle - self.target) / 0.4, abs(self.angle) > 0.2

    @staticmethod
    def demonstrator(observation):
        angle, target, velocity = observation
        return np.clip([-0.8 * (angle - target) - 0.2 * target - 0.5 * velocity], -1, 1)

    @staticmethod
    def poor_demonstrator(observation):
        return np.clip([-0.15 * observation[0] - 0.1 * observation[2]], -1, 1)  # Too weak to hold it up.

    @staticmethod
    def config():
        config = PPOConfig().rl_module(model_config={"fcnet_hiddens": [64, 64], "free_log_std": True})
        config.training(train_batch_size_per_learner=600, minibatch_size=100, num_epochs=10, lr=3e-3)
        return config.training(gamma=0.97, lambda_=0.9, vf_loss_coeff=0.05, vf_clip_param=1000)


class Servo:
    """The physics, safeguards, reward and settings of examples/servo.py."""

    action_space = Box(-1, 1, (1,), np.float32)
    observation_space = Dict({name: Box(-2, 2, (1,), np.float32) for name in ("position", "error", "command")})
    steps, give_up = 40, 2_000
    demonstrations, demonstration_steps = 3, 40

    def __init__(self, random):
        self.position, self.command, self.target = 0.0, 0.0, random.uniform(-0.7, 0.7)

    @property
    def observation(self):
        return {"position": [self.position], "error": [self.target - self.position], "command": [self.command]}

    def step(self, action):
        wanted = -0.5 * np.sign(self.position) if abs(self.position) > 0.8 else float(action[0])
        self.command = float(np.clip(wanted, self.command - 0.4, self.command + 0.4))
        self.position = float(np.clip(self.position + 0.1 * self.command, -1, 1))
        return [self.command], 1 - abs(self.target - self.position), False

    @staticmethod
    def demonstrator(observation):
        return np.clip(4 * np.asarray(observation["error"]), -1, 1)

    @staticmethod
    def poor_demonstrator(observation):
        return 0.3 * np.asarray(observation["error"])

    @staticmethod
    def config():
        network = {"fcnet_hiddens": [64], "fcnet_activation": "relu"}
        config = SACConfig().rl_module(
            model_config={**network, "fusionnet_hiddens": [], "fusionnet_activation": "relu"}
        )
        config.env_runners(rollout_fragment_length=4)
        config.training(train_batch_size_per_learner=64, training_intensity=64)
        config.training(num_steps_sampled_before_learning_starts=120)
        config.training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 100_000})
        config.training(gamma=0.8, tau=0.03, initial_alpha=0.05, actor_lr=3e-3, critic_lr=3e-3, alpha_lr=2e-3)
        return config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=40)


TASKS = {"cartpole": CartPole, "pendulum": Pendulum, "servo": Servo}


class Simulated(SafeExternalEnv):
    def __init__(self, config):
        self.task, self.steps = config["task"], config["steps"]
        self.random, self.returns = np.random.default_rng(config["seed"]), []
        super().__init__(self.task.action_space, self.task.observation_space)

    def run(self):
        while True:
            rig, total = self.task(self.random), 0.0
            with self.episode() as episode:
                for _ in range(self.steps):
                    action = episode.get_action(rig.observation)
                    applied, reward, terminated = rig.step(action)
                    if not np.array_equal(applied, action):
                        episode.log_applied(applied)
                    episode.log_returns(reward)
                    total += reward
                    if terminated:
                        break
                self.returns.append(total)
                episode.end(rig.observation, truncated=not terminated)


def trial(task, act):
    """The mean return from fixed starts. ``act`` takes a list of observations."""
    random = np.random.default_rng(1000)
    rigs, total = [task(random) for _ in range(TRIALS)], 0.0
    for _ in range(task.steps):
        results = [rig.step(action) for rig, action in zip(rigs, act([rig.observation for rig in rigs]))]
        total += sum(reward for _, reward, _ in results)
        rigs = [rig for rig, (_, _, terminated) in zip(rigs, results) if not terminated]
        if not rigs:
            break
    return total / TRIALS


def trial_of_algorithm(task, algorithm):
    module = algorithm.get_module()

    def act(observations):
        rows = np.array([flatten(task.observation_space, observation) for observation in observations])
        inputs = module.forward_inference({"obs": torch.from_numpy(rows)})["action_dist_inputs"]
        best = module.get_inference_action_dist_cls().from_logits(inputs).to_deterministic().sample().detach().numpy()
        return best.clip(-1, 1) if isinstance(task.action_space, Box) else best

    return trial(task, act)


def config_for(task, seed):
    config = task.config().environment(Simulated, env_config={"task": task, "steps": task.steps, "seed": seed})
    return config.env_runners(num_env_runners=0).debugging(seed=seed)


class Run(NamedTuple):
    curve: list  # Pairs of the rig's steps so far and a trial's return: at the start, and after each iteration.
    first_returns: list  # Of the episodes on the rig in the first iterations, which explore.

    def steps_to(self, goal):
        return next((steps for steps, score in self.curve if score >= goal), math.inf)


def train(task, seed, goal, demonstrator=None):
    with built(config_for(task, seed)) as algorithm, tempfile.TemporaryDirectory() as folder:
        if demonstrator:
            env = Simulated({"task": task, "steps": task.demonstration_steps, "seed": 100 + seed})
            play(env, demonstrator, episodes=task.demonstrations, record=folder)
            shown = warm_start(algorithm, folder).steps
        else:
            shown = 0
        run = Run([(shown, trial_of_algorithm(task, algorithm))], [])
        while len(run.curve) <= FIRST_ITERATIONS or (
            run.steps_to(goal) == math.inf and run.curve[-1][0] < task.give_up
        ):
            steps = shown + int(steps_sampled(algorithm.train()))
            if len(run.curve) == FIRST_ITERATIONS:
                run.first_returns.extend(algorithm.env_runner.env.returns)
            run.curve.append((steps, trial_of_algorithm(task, algorithm)))
    return run


def show(what, figures, form="{:,.0f}"):
    median = statistics.median(figures)
    print(f"  {what}: {form.format(median)} ({'; '.join(map(form.format, figures))})", flush=True)
    return median


def measure(task, seeds, parts):
    good = trial(task, lambda observations: map(task.demonstrator, observations))
    goal = GOAL * good
    print(f"{task.__name__}: the demonstrator's return is {good:.1f}, and the goal {goal:.1f}", flush=True)
    if "scratch" in parts:
        scratch = show("steps from scratch", [train(task, seed, goal).steps_to(goal) for seed in seeds])
    if "warm" in parts:
        runs = [train(task, seed, goal, task.demonstrator) for seed in seeds]
        warm = show("steps with a warm start", [run.steps_to(goal) for run in runs])
        if "scratch" in parts:
            print(f"  warm start to scratch: {warm / scratch:.2f}")
        first = f"in the first {FIRST_ITERATIONS} iterations, to the demonstrator's"
        lowest = [min(score for _, score in run.curve[1 : FIRST_ITERATIONS + 1]) / good for run in runs]
        show(f"lowest trial {first}", lowest, "{:.2f}")
        show(f"mean return on the rig {first}", [statistics.mean(run.first_returns) / good for run in runs], "{:.2f}")
    if "poor" in parts:
        poor = trial(task, lambda observations: map(task.poor_demonstrator, observations))
        halfway = (poor + good) / 2
        runs = [train(task, seed, goal, task.poor_demonstrator) for seed in seeds]
        show(f"from a demonstrator of {poor:.1f}, steps to {halfway:.1f}", [run.steps_to(halfway) for run in runs])
        show("and to the goal", [run.steps_to(goal) for run in runs])


def main():
    parts = ["scratch", "warm", "poor"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"some of {list(TASKS)}")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ray.init(num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)  # RLlib needs one even with no workers.
    for name in options.tasks:
        measure(TASKS[name], range(1, options.seeds + 1), options.parts)


if __name__ == "__main__":
    main()

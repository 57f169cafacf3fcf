"""SAC learns to position a simulated slide that runs on the wall clock, behind the safeguards of a real rig.

    python examples/servo.py

A rate limit and an operator change the policy's commands, and SAC trains on what the motor really got. A late
action is replaced by a fallback. Every fourth episode is an evaluation, on the same rig.
For a real rig, replace the class ``Slide`` and the function ``operator``. The rest stays.
"""

import argparse
import itertools
import logging
import os
import random
import time

import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Dict
from loop_rate_limiters import RateLimiter
from matplotlib.figure import Figure
from ray.rllib.algorithms.sac import SACConfig

from safe_external_env import ActionTimeoutError, EpisodeClosedError, SafeExternalEnv

CONTROL_HZ = 20
EPISODE_STEPS = 40  # Each pays 1, less the distance to the target.
RATE_LIMIT = 0.4  # The most that the command may change in one tick.
DANGER = 0.8  # The end stops are at -1 and 1.
LEARNED = 36.0  # Training stops when two evaluations in a row, one to each side, return this much.
# Small, so that updates are quick. The critic's "fusion" layers are by default far larger, and saturate at these rates.
NETWORK = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "fusionnet_hiddens": [], "fusionnet_activation": "relu"}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=180, help="the most time to train for")
    parser.add_argument("--plot", default="servo.png", help="where to write the learning curve")
    return parser.parse_args()


class Slide:
    """REPLACE THIS with your hardware. It moves at the commanded speed until it is told otherwise."""

    def __init__(self):
        self.position = self.command = 0.0
        self.on, self.since = False, time.monotonic()

    def home(self):
        self.position, self.command, self.on = 0.0, 0.0, True

    def read(self):
        now = time.monotonic()
        self.position = float(np.clip(self.position + 2 * self.command * (now - self.since), -1, 1))
        self.since = now
        return self.position

    def drive(self, command):
        self.read()
        self.command, self.on = command, True

    def motor_off(self):
        """Any thread may call this, at any time and more than once. It must not wait for ``drive``."""
        self.command, self.on = 0.0, False


def operator(position):
    """REPLACE THIS with a joystick. Its command while someone takes over, else None."""
    return -0.5 * np.sign(position) if abs(position) > DANGER else None


class Servo(SafeExternalEnv):
    def __init__(self, config):
        # The runner flattens a Dict. The last command is in it because the rate limit depends on that.
        observations = Dict({name: Box(-2, 2, (1,), np.float32) for name in ("position", "error", "command")})
        limits = {"max_concurrent": 1, "idle_timeout": 2, "action_timeout": 2, "max_aborts": 10}
        super().__init__(Box(-1, 1, (1,), np.float32), observations, realtime=True, **limits)
        self.slide = None
        self.takeovers = self.limited = 0

    def run(self):
        self.slide = Slide()
        for number in itertools.count():
            trains = number % 4 > 0
            target = random.uniform(-0.7, 0.7) if trains else (0.6 if number % 8 else -0.6)
            try:
                with self.episode(training_enabled=trains, explore=trains, stop=self.slide.motor_off) as episode:
                    self.move_to(target, episode)
            except (ActionTimeoutError, EpisodeClosedError):
                pass  # The policy or this loop stood still for too long, and the motor is off. Start over.

    def move_to(self, target, episode):
        self.slide.home()
        tick, command = RateLimiter(CONTROL_HZ, warn=False), 0.0
        observation = self.observe(target, command)
        for _ in range(EPISODE_STEPS):
            [proposed] = episode.get_action(observation, timeout=0.5 / CONTROL_HZ, fallback=[0.0])
            command = self.make_safe(float(proposed), command, *observation["position"])
            self.slide.drive(command)
            if command != proposed:
                episode.log_applied([command])
            tick.sleep()
            observation = self.observe(target, command)
            episode.log_returns(1 - abs(*observation["error"]))
        episode.end(observation, truncated=True)

    def make_safe(self, proposed, previous, position):
        by_hand = operator(position)
        wanted = proposed if by_hand is None else by_hand
        command = float(np.clip(wanted, previous - RATE_LIMIT, previous + RATE_LIMIT))
        self.takeovers += by_hand is not None
        self.limited += command != wanted
        return command

    def observe(self, target, command):
        position = self.slide.read()
        return {"position": [position], "error": [target - position], "command": [command]}


def build():
    return (
        SACConfig()
        .environment(Servo)
        # The control loop gets a process of its own. The learner makes eight updates for each sample.
        .env_runners(num_env_runners=1, rollout_fragment_length=4)
        .training(train_batch_size_per_learner=64, training_intensity=64, num_steps_sampled_before_learning_starts=120)
        .training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 100_000})
        .training(gamma=0.8, tau=0.03, initial_alpha=0.05, actor_lr=3e-3, critic_lr=3e-3, alpha_lr=2e-3)
        .rl_module(model_config=NETWORK)
        .reporting(min_sample_timesteps_per_iteration=0, metrics_num_episodes_for_smoothing=3)
        .build_algo()
    )


def train(algorithm, seconds, training, evaluations):
    """Fills two lists of (time, return)."""
    began, evaluated = time.monotonic(), 0
    while time.monotonic() - began < seconds and not learned(evaluations):
        result = algorithm.train().get("env_runners", {})
        now = time.monotonic() - began
        if np.isfinite(result.get("episode_return_mean", np.nan)):  # Else no episode has ended in this iteration.
            training.append((now, result["episode_return_mean"]))
        evaluation = result.get("external_env", {}).get("evaluation_episodes", {"count": 0})
        if evaluation["count"] > evaluated:
            evaluated = evaluation["count"]
            evaluations.append((now, evaluation["return_latest"]))
            print(f"{now:3.0f} s: evaluation return {evaluation['return_latest']:.1f} of {EPISODE_STEPS}", flush=True)


def learned(evaluations):
    return len(evaluations) >= 2 and all(total >= LEARNED for _, total in evaluations[-2:])


def shut_down(runner):
    env = runner.env.envs[0]
    env.close()
    return (
        f"Motor: {'ON' if env.slide and env.slide.on else 'off'}\n"
        f"Commands: {env.limited} rate-limited, {env.takeovers} taken over, {env.episode_stats().late_actions} late"
    )


def plot(training, evaluations, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*training), label="training")
    axes.plot(*zip(*evaluations), marker="o", label="evaluation")
    axes.axhline(LEARNED, color="gray", linestyle="--", label="goal")
    axes.set(title="SAC positions the slide", xlabel="training time (s)", ylabel="return")
    axes.set(xlim=(0, None), ylim=(None, EPISODE_STEPS))
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)
    print(f"Learning curve: {path}")


def main():
    options = parse_options()
    torch.set_num_threads(1)  # Leaves a core to the control loop.
    os.environ.setdefault("RAY_worker_niceness", "0")
    ray.init(include_dashboard=False, logging_level=logging.ERROR)
    algorithm, training, evaluations = build(), [], []
    try:
        train(algorithm, options.seconds, training, evaluations)
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        print(*algorithm.env_runner_group.foreach_env_runner(shut_down, local_env_runner=False))
        algorithm.stop()
    print(f"Learned after {evaluations[-1][0]:.0f} s" if learned(evaluations) else "Not yet learned")
    plot(training, evaluations, options.plot)


if __name__ == "__main__":
    main()

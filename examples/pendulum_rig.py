"""A rig and its training: the file to copy for a device of your own. pendulum.py runs it in each of these ways.

train(ppo_config(), "pendulum")                       # Inside RLlib.
connect(Pendulum(), "ws://trainer:9900")              # On the rig's own computer. Needs no Ray.
play(Pendulum(), load_policy("pendulum/best.onnx"))   # Deployed. Needs no Ray.
"""

import random
import time

import numpy as np
from gymnasium.spaces import Box
from loop_rate_limiters import RateLimiter
from pendulum_simulation import Device, SensorError  # REPLACE these with your hardware's.

from safe_external_env import ActionTimeoutError, EpisodeClosedError, SafeExternalEnv

ACTIONS = Box(-1, 1, (1,), np.float32)  # The motor command.
OBSERVATIONS = Box(-20, 20, (3,), np.float32)  # Angle, target angle, angular velocity.
UNITS = np.array([0.1, 0.1, 0.3])  # rad, rad, rad/s. On inputs near 1, PPO learns faster and more surely.
CONTROL_HZ = 100
FALLEN = 0.2  # rad
EPISODE_SECONDS = 5.0


class Pendulum(SafeExternalEnv):
    device_class = Device
    device = None

    def __init__(self, config=None):
        super().__init__(
            ACTIONS,
            OBSERVATIONS,
            max_concurrent=1,
            idle_timeout=0.3,  # The motor is stopped if the driver is silent for so many seconds,
            action_timeout=2,  # or the policy for so many.
            max_aborts=10,  # After so many failed episodes in a row, the rig pauses until it is resumed.
            realtime=True,
        )

    def run(self):
        self.device = self.device_class()  # Not in __init__: RLlib may build copies of an env that it never runs.
        while True:
            try:
                with self.episode(stop=self.device.motor_off) as episode:
                    self.balance(episode)
            except (SensorError, EpisodeClosedError, ActionTimeoutError):
                pass  # The episode is aborted or reaped, or the connection broke, and the motor is off. Start over.

    def balance(self, episode):
        self.device.home()  # Inside the block, so that a stop follows. In a long move, call episode.keep_alive().
        target = random.uniform(-0.05, 0.05)
        tick, time_limit = RateLimiter(CONTROL_HZ, warn=False), time.monotonic() + EPISODE_SECONDS
        observation, fell = self.observe(target), False
        while not fell and time.monotonic() < time_limit:
            self.device.drive(float(episode.get_action(observation)[0]))
            tick.sleep()
            observation = self.observe(target)
            angle = observation[0] * UNITS[0]
            fell = abs(angle) > FALLEN
            episode.log_returns(1 - abs(angle - target) / (2 * FALLEN))
        episode.end(observation, truncated=not fell)

    def observe(self, target):
        angle, velocity = self.device.read()
        return np.array([angle, target, velocity]) / UNITS

    def close(self):
        if self.device:
            self.device.unplug()


def ppo_config(env=Pendulum):
    # Imported here, so that a computer with no Ray can import this file.
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        PPOConfig()
        .environment(env)
        # The control loop gets a process of its own. Short fragments let Ctrl-C through within a second.
        .env_runners(num_env_runners=1, rollout_fragment_length=100)
        .training(train_batch_size_per_learner=600, minibatch_size=100, num_epochs=10, lr=3e-3)
        .training(gamma=0.97, lambda_=0.9, vf_loss_coeff=0.05, vf_clip_param=1000)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "free_log_std": True})
    )

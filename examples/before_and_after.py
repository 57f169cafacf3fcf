"""A driver written for RLlib's ExternalEnv. Only the import differs between before and after.

python examples/before_and_after.py --before    # fails: on Ray 2.2 with a false leak alarm
python examples/before_and_after.py             # trains, on Ray 2.2 and on the newest
"""

import sys

import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig

if "--before" in sys.argv:
    from ray.rllib.env.external_env import ExternalEnv
else:
    from safe_external_env import ExternalEnv

if ray.__version__.startswith("2.2."):
    from gym.spaces import Box, Discrete
else:
    from gymnasium.spaces import Box, Discrete


class Thermostat(ExternalEnv):
    """Switches a heater to keep a room at zero."""

    def __init__(self, config):
        ExternalEnv.__init__(self, Discrete(2), Box(-30, 30, (1,), np.float32), max_concurrent=1)

    def run(self):
        while True:
            episode_id = self.start_episode()
            temperature = np.random.uniform(-2, 2, 1).astype(np.float32)
            for _ in range(20):
                heating = self.get_action(episode_id, temperature)
                temperature = temperature + (0.5 if heating else -0.5)
                self.log_returns(episode_id, -abs(float(temperature[0])))
            self.end_episode(episode_id, temperature)


def main():
    ray.init(include_dashboard=False)
    config = PPOConfig().environment(Thermostat).framework("torch").training(train_batch_size=400, lr=1e-3)
    if hasattr(config, "env_runners"):  # Ray renamed these; the env does not care.
        config.env_runners(num_env_runners=1, batch_mode="complete_episodes")
    else:
        config.rollouts(num_rollout_workers=1, batch_mode="complete_episodes")
    algorithm = getattr(config, "build_algo", config.build)()
    try:
        for iteration in range(1, 4):
            result = algorithm.train()
            result = result.get("env_runners", result)
            mean = result.get("episode_return_mean", result.get("episode_reward_mean"))
            print(f"Iteration {iteration}: mean return {mean:.1f}")
    finally:
        algorithm.stop()


if __name__ == "__main__":
    main()

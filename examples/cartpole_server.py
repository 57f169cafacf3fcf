"""Trains PPO on whatever CartPoles connect to it: cartpole_client.py, cartpole_client.mjs, or any number of both.

python examples/cartpole_server.py
"""

import argparse
import os

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig

from safe_external_env import PolicyServer

TOKEN = os.environ.get("SAFE_EXTERNAL_ENV_TOKEN")


class CartPoleServer(PolicyServer):
    def __init__(self, config):
        super().__init__(
            spaces.Discrete(2),
            spaces.Box(-np.inf, np.inf, (4,), np.float32),
            host=config["host"],
            port=config["port"] + config.worker_index,  # Each env runner takes a port of its own.
            token=TOKEN,
            ssl=False if config["no_tls"] else None,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="any other needs the variable SAFE_EXTERNAL_ENV_TOKEN")
    parser.add_argument("--port", type=int, default=9900)
    parser.add_argument("--no-tls", action="store_true", help="the JavaScript client needs it, if there is a token")
    parser.add_argument("--goal", type=float, default=200, help="stop at this mean return")
    parser.add_argument("--iterations", type=int, default=100, help="or after so many updates")
    options = parser.parse_args()

    algorithm = (
        PPOConfig()
        .environment(CartPoleServer, env_config=vars(options))
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=2000, minibatch_size=250, num_epochs=6, lr=0.002, vf_loss_coeff=0.01)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .build_algo()
    )
    print(f"Waiting for clients at ws://{options.host}:{options.port}", flush=True)
    try:
        for _ in range(options.iterations):
            result = algorithm.train()["env_runners"]
            mean = result.get("episode_return_mean", 0.0)
            print(f"{result['num_env_steps_sampled_lifetime']:.0f} steps, mean return {mean:.1f}", flush=True)
            if mean >= options.goal:
                print("Learned.")
                break
    finally:
        algorithm.stop()


if __name__ == "__main__":
    main()

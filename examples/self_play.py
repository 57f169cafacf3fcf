"""One policy learns tic-tac-toe by playing both sides. A move to a taken square loses at once.

python examples/self_play.py
"""

import argparse

import numpy as np
import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig

from safe_external_env import SafeExternalMultiAgentEnv

LINES = np.array([(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)])


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=30)
    return parser.parse_args()


class TicTacToe(SafeExternalMultiAgentEnv):
    def __init__(self, config):
        # Both players share these spaces. Each sees its own marks, and then the other's.
        super().__init__(Discrete(9), Box(0, 1, (18,), np.float32), max_concurrent=1)

    def run(self):
        while True:
            with self.episode() as game:
                game.log_returns(self.play(game))
                game.end({})

    def play(self, game):
        """Returns both players' rewards."""
        marks = {"X": np.zeros(9), "O": np.zeros(9)}
        mover, other = "X", "O"
        for _ in range(9):
            square = game.get_action({mover: np.concatenate([marks[mover], marks[other]])})[mover]
            if marks[mover][square] or marks[other][square]:
                game.log_returns({}, {mover: {"illegal": True}})
                return {mover: -2}
            marks[mover][square] = 1
            if marks[mover][LINES].all(axis=1).any():
                return {mover: 1, other: -1}
            mover, other = other, mover
        return {"X": 0, "O": 0}


def count_illegal_moves(*, episode, metrics_logger, **kwargs):
    illegal = any(agent.get_infos(-1).get("illegal") for agent in episode.agent_episodes.values())
    metrics_logger.log_value("illegal", float(illegal), reduce="mean")


def configure():
    return (
        PPOConfig()
        .environment(TicTacToe)
        .env_runners(num_env_runners=0)
        .multi_agent(policies={"player"}, policy_mapping_fn=lambda agent_id, episode, **kwargs: "player")
        .callbacks(on_episode_end=count_illegal_moves)
        .training(train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=6, lr=3e-3)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
    )


def main():
    options = parse_options()
    ray.init(include_dashboard=False)
    algorithm = configure().build_algo()
    try:
        for iteration in range(1, options.iterations + 1):
            result = algorithm.train()["env_runners"]
            print(f"{iteration:3}: {result['num_episodes']:.0f} games, {result['illegal']:.0%} lost by an illegal move")
    finally:
        algorithm.stop()


if __name__ == "__main__":
    main()

"""Plays CartPole for cartpole_server.py. It needs neither Ray nor PyTorch, and outlasts a restart of the server.

python examples/cartpole_client.py

If the server has a token, set the variable SAFE_EXTERNAL_ENV_TOKEN to it.
"""

import argparse
import itertools
import os

import gymnasium

from safe_external_env import EpisodeClosedError, PolicyClient


def make_safe(report):
    """Stop your motor here. It runs once for each episode, also when the server has vanished."""
    print(f"{report.outcome} after {report.steps} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="ws://127.0.0.1:9900")
    parser.add_argument("--inference", choices=["local", "remote"], default="local")
    parser.add_argument("--episodes", type=int, help="by default, until Ctrl-C")
    parser.add_argument("--no-tls", action="store_true", help="if the server was given it too")
    options = parser.parse_args()

    game = gymnasium.make("CartPole-v1")  # Replace the game with your own.
    access = {"token": os.environ.get("SAFE_EXTERNAL_ENV_TOKEN"), "ssl": False if options.no_tls else None}
    with PolicyClient(options.address, options.inference, **access, on_episode_closed=make_safe) as client:
        for _ in itertools.islice(itertools.count(), options.episodes):
            try:
                with client.episode() as episode:
                    observation, _ = game.reset()
                    terminated = truncated = False
                    while not (terminated or truncated):
                        observation, reward, terminated, truncated, _ = game.step(episode.get_action(observation))
                        episode.log_returns(reward)
                    episode.end(observation, truncated=not terminated)
            except EpisodeClosedError as error:
                print(error, flush=True)  # The next start waits for the server to come back.


if __name__ == "__main__":
    main()

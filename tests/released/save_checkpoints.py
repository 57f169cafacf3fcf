"""A user's program, for any release: ``save_checkpoints.py FOLDER`` trains on each sampler and saves."""

import pickle
import sys
from pathlib import Path

import ray
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

import safe_external_env
from safe_external_env import (
    EpisodeClosedError,
    EpisodeReport,
    ExternalEnvRunner,
    ExternalMultiAgentEnvRunner,
    Outcome,
    SafeExternalEnv,
    SafeExternalMultiAgentEnv,
)


class Arm(SafeExternalEnv):
    spaces = Discrete(2), Box(-1, 1, (1,))
    observation, reward = (0.5,), 1.0

    def __init__(self, config):
        self.folder = Path(config["folder"])
        super().__init__(*self.spaces, max_concurrent=1)

    def run(self):
        while True:
            try:
                with self.episode() as episode:
                    actions = []
                    for t in range(4):
                        actions.append(episode.get_action(self.observe(t)))
                        episode.log_returns(self.reward)
                    (self.folder / "latest actions").write_bytes(pickle.dumps(actions))
                    episode.end(self.observe(4))
            except EpisodeClosedError:
                pass

    def observe(self, t):
        return self.observation

    def on_episode_closed(self, report: EpisodeReport):
        if report.outcome is Outcome.ENDED:
            (self.folder / "ended").touch()

    def close(self):
        super().close()
        if self.ident:
            (self.folder / "closed").write_text(f"{self.episode_stats().open} open")


class Valve(Arm):
    """Its actions depend on the weights, on the user's connectors and their state, and on RLlib's scaling."""

    spaces = Box(0, 10, (2,)), Dict(level=Box(0, 100, (1,)), gear=Discrete(3))

    def observe(self, t):
        return {"level": [20.0 * t], "gear": t % 3}


class ArmWithReset(Arm):
    def run(self):
        self.reset()
        super().run()

    def reset(self):
        self.observation = (0.25,)


class Pair(Arm, SafeExternalMultiAgentEnv):
    def run(self):
        self.observation, self.reward = {"left": [0.5], "right": [0.5]}, {"left": 0.5, "right": 0.5}
        super().run()


def best_actions(algorithm, folder):
    """What the driver gets in one whole episode, with no exploration."""
    for connector in algorithm.env_runner._env_to_module.connectors:
        if isinstance(connector, MeanStdFilter):
            connector._update_stats = False
    algorithm.env_runner.sample(num_episodes=2, explore=False)  # The first may have begun in training.
    return pickle.loads((folder / "latest actions").read_bytes())


def save(folder, env, runner):
    folder.mkdir()
    config = PPOConfig().environment(env, env_config={"folder": str(folder)})
    config.env_runners(num_env_runners=0, env_runner_cls=runner).rl_module(model_config={"fcnet_hiddens": [8]})
    config.training(train_batch_size_per_learner=32, minibatch_size=16, num_epochs=1)
    if env is Valve:
        config.env_runners(env_to_module_connector=lambda *_, **__: [FlattenObservations(), MeanStdFilter()])
    if env is Pair:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    algorithm = config.build_algo()
    algorithm.train()
    algorithm.save_to_path(folder / "checkpoint")
    (folder / "weights").write_bytes(pickle.dumps(algorithm.env_runner.module.get_state()))
    (folder / "actions").write_bytes(pickle.dumps(best_actions(algorithm, folder)))
    algorithm.stop()
    for mark in ("ended", "closed", "latest actions"):
        (folder / mark).unlink()


if __name__ == "__main__":
    ray.init()
    root = Path(sys.argv[1])
    (root / "package").write_text(safe_external_env.__file__)
    save(root / "swap alone", Valve, None)
    save(root / "runner", ArmWithReset, ExternalEnvRunner)
    save(root / "multi-agent runner", Pair, ExternalMultiAgentEnvRunner)

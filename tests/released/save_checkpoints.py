"""A user's program, for any release: ``save_checkpoints.py FOLDER`` trains on each sampler and saves."""

import pickle
import sys
from pathlib import Path

import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig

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
    observation, reward = (0.5,), 1.0

    def __init__(self, config):
        self.folder = Path(config["folder"])
        super().__init__(Discrete(2), Box(-1, 1, (1,)), max_concurrent=1)

    def run(self):
        while True:
            try:
                with self.episode() as episode:
                    for _ in range(4):
                        episode.get_action(self.observation)
                        episode.log_returns(self.reward)
                    episode.end(self.observation)
            except EpisodeClosedError:
                pass

    def on_episode_closed(self, report: EpisodeReport):
        if report.outcome is Outcome.ENDED:
            (self.folder / "ended").touch()

    def close(self):
        super().close()
        if self.ident:
            (self.folder / "closed").write_text(f"{self.episode_stats().open} open")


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


def save(folder, env, runner):
    folder.mkdir()
    config = PPOConfig().environment(env, env_config={"folder": str(folder)})
    config.env_runners(num_env_runners=0, env_runner_cls=runner).rl_module(model_config={"fcnet_hiddens": [8]})
    config.training(train_batch_size_per_learner=32, minibatch_size=16, num_epochs=1)
    if env is Pair:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    algorithm = config.build_algo()
    algorithm.train()
    algorithm.save_to_path(folder / "checkpoint")
    (folder / "weights").write_bytes(pickle.dumps(algorithm.env_runner.module.get_state()))
    algorithm.stop()
    for mark in ("ended", "closed"):
        (folder / mark).unlink()


ray.init()
root = Path(sys.argv[1])
(root / "version").write_text(safe_external_env.__version__)
save(root / "face", Arm, None)
save(root / "runner", ArmWithReset, ExternalEnvRunner)
save(root / "multi-agent runner", Pair, ExternalMultiAgentEnvRunner)

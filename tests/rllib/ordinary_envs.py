"""``ordinary_envs.py with|without FOLDER`` trains two envs that are not ours, with or without our import."""

import json
import sys
import uuid
from pathlib import Path

import gymnasium
import numpy as np
import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune import register_env

folder = Path(sys.argv[2])
folder.mkdir()
if sys.argv[1] == "with":
    import safe_external_env  # noqa: F401


class Pair(MultiAgentEnv):
    def __init__(self):
        super().__init__()
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 1, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(2))

    def reset(self, *, seed=None, options=None):
        # The global generator, which RLlib seeds before it builds the env.
        return {agent: np.random.random(1).astype(np.float32) for agent in self.agents}, {}

    def step(self, actions):
        rewards = {agent: float(action) for agent, action in actions.items()}
        return self.reset()[0], rewards, {"__all__": np.random.random() < 0.2}, {}, {}


def actions_of(runner):
    episodes = runner.sample(num_timesteps=40)
    agents = [own for episode in episodes for own in getattr(episode, "agent_episodes", {0: episode}).values()]
    return [(int(a), float(o[0])) for own in agents for a, o in zip(own.get_actions(), own.get_observations())]


def train(name, make, config):
    def creator(context):
        (folder / f"{name}-{uuid.uuid4()}").touch()
        return make()

    register_env(name, creator)
    config.environment(name).debugging(seed=1).rl_module(model_config={"fcnet_hiddens": [8]})
    algorithm = config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1).build_algo()
    actions = algorithm.env_runner_group.foreach_env_runner(actions_of, local_env_runner=not config.num_env_runners)
    metrics = algorithm.train()["env_runners"]
    algorithm.save_to_path(folder / f"checkpoint-{name}")
    seen = {
        "classes": algorithm.env_runner_group.foreach_env_runner(lambda runner: type(runner).__name__),
        "actions": actions[0],
        "metrics": [sorted(metrics), float(metrics["episode_return_mean"]), float(metrics["episode_len_mean"])],
        "timeout": algorithm.config.sample_timeout_s,
    }
    algorithm.stop()
    return {**seen, "built": len(list(folder.glob(f"{name}-*")))}


ray.init()
single = PPOConfig().env_runners(num_env_runners=1)
several = PPOConfig().env_runners(num_env_runners=0, num_envs_per_env_runner=2)
several.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")
seen = {
    "single": train("single", lambda: gymnasium.make("CartPole-v1"), single),
    "several": train("pair", Pair, several),
}
(folder / "seen").write_text(json.dumps({**seen, "wrapped": hasattr(EnvRunnerGroup._make_worker, "__wrapped__")}))

"""A valve whose right setting follows from what it sees, recordings of a rule that knows it, and configs for both."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import RecordedEpisode, SafeExternalEnv
from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for warm_start", allow_module_level=True)

from testkit.samplers import configure

LENGTH = 8
LEVEL = spaces.Box(-1, 1, (1,), np.float32)
FLOW = spaces.Box(0, 10, (1,), np.float32)
GEARS = spaces.Discrete(3, start=-1)


def flow_for(levels):
    return 5 + 3 * levels


def gear_for(levels):
    return np.round(1.5 * levels[..., 0] * 0.99).astype(int)


class Valve(SafeExternalEnv):
    """Shows levels, as ``show`` puts them, and keeps each with the action that it got."""

    def __init__(self, config):
        super().__init__(config.get("actions", FLOW), config.get("observations", LEVEL))
        self.show, self.seen, self.began = config.get("show", lambda level: level), [], False

    def run(self):
        self.began = True
        random = np.random.default_rng(1)
        while True:
            with self.episode() as episode:
                for level in random.uniform(-1, 1, (LENGTH, 1)).astype(np.float32):
                    self.seen.append((level, episode.get_action(self.show(level))))
                    episode.log_returns(1.0)
                episode.end(self.show(level))


def recorded(rule=flow_for, show=lambda levels: levels, count=30, **fields):
    """Episodes that the task ended, with a reward of 1 for each step."""
    fields = {"rewards": np.ones(LENGTH), "terminated": True, **fields}
    levels = np.random.default_rng(0).uniform(-1, 1, (count, LENGTH + 1, 1)).astype(np.float32)
    return [RecordedEpisode(show(own), rule(own[:-1]), id=f"e{i}", **fields) for i, own in enumerate(levels)]


def config_for(algorithm=None, sampler="runner", connectors=(), model=None, env=None, **settings):
    config = configure(sampler, Valve, algorithm, env_config=env or {}, seed=0, min_time_s_per_iteration=0, **settings)
    if connectors:
        config.env_runners(env_to_module_connector=lambda *_: [make() for make in connectors])
    critic = {"fusionnet_hiddens": [16], "fusionnet_activation": "relu"}
    return config.rl_module(model_config={"fcnet_hiddens": [16], **critic, **(model or {})})


def valve_of(runner):
    return runner.env.unwrapped.envs[0].unwrapped


def play_on(runner, explore=False, episodes=10):
    """The levels that the valve showed, by episode, and the actions that it got."""
    seen = valve_of(runner).seen
    runner.sample(num_episodes=1, explore=explore)  # Finishes one that was under way.
    start = len(seen) // LENGTH * LENGTH + LENGTH
    runner.sample(num_episodes=episodes + 2, explore=explore)
    levels, actions = zip(*seen[start : start + episodes * LENGTH])
    return np.array(levels), list(actions)


def flow_error(runner, rule=flow_for, explore=False):
    """The root mean square distance from the rule's flow."""
    levels, flows = play_on(runner, explore)
    return float(np.sqrt(np.mean((np.array(flows) - rule(levels)) ** 2)))

"""Drivers as users write them. They are in a module so that remote runners can import them."""

import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from safe_external_env import ExternalEnv, ExternalMultiAgentEnv, SafeExternalEnv


def serial_rig(base):
    """Upstream's style, with a reused buffer, loose types and episodes that end by the wall clock."""

    class SerialRig(base):
        def __init__(self, config=None):
            self.action_space = spaces.Box(-1, 1, (1,), np.float32)
            self.observation_space = spaces.Box(-100, 100, (3,), np.float32)
            self.buffer = np.zeros(3, np.float32)
            base.__init__(self, self.action_space, self.observation_space, max_concurrent=1)

        def run(self):
            for number in range(10**9):
                episode_id, began = self.start_episode(), time.monotonic()
                self.buffer[:] = 0
                while time.monotonic() - began < (0.05 if number % 4 else 0) and self.buffer[1] < 10:
                    action = self.get_action(episode_id, self.buffer)
                    self.buffer += (action[0], 1, 0)
                    self.log_returns(episode_id, 0 if self.buffer[0] < 0 else 1)
                self.end_episode(episode_id, [0, 0, 0])

    return SerialRig


SerialRig = serial_rig(ExternalEnv)


class CartPole(SafeExternalEnv):
    """``width`` carts, which one thread steps in turn. A share ``logged`` of the actions is its own."""

    def __init__(self, config):
        self.width, self.logged = config.get("width", 1), config.get("logged", 0)
        self.pace = config.get("pace", 0)
        cart = gymnasium.make("CartPole-v1")
        super().__init__(cart.action_space, cart.observation_space, realtime=config.get("realtime", False))

    def run(self):
        chance = random.Random(0)
        games = [self.play(seed, chance) for seed in range(self.width)]
        while True:
            for game in games:
                next(game)

    def play(self, seed, chance):
        cart = gymnasium.make("CartPole-v1")
        cart.reset(seed=seed)
        while True:
            with self.episode() as episode:
                observation, terminated, truncated = cart.reset()[0], False, False
                while not (terminated or truncated):
                    if chance.random() < self.logged:
                        action = chance.randrange(2)
                        episode.log_action(observation, action)
                    else:
                        action = episode.get_action(observation)
                    observation, reward, terminated, truncated, _ = cart.step(int(action))
                    episode.log_returns(reward)
                    if self.pace:
                        time.sleep(self.pace)
                    yield
                episode.end(observation, truncated=not terminated)


class Recall(SafeExternalEnv):
    """A cue, three blanks, and a point for naming the cue. Four episodes are interleaved."""

    def __init__(self, config):
        super().__init__(spaces.Discrete(2), spaces.Box(-1, 1, (2,), np.float32))

    def run(self):
        games = [self.play(random.Random(seed)) for seed in range(4)]
        chance = random.Random(0)
        while True:
            next(chance.choice(games))

    def play(self, chance):
        while True:
            with self.episode() as episode:
                cue = chance.randrange(2)
                for observation in ([2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]):
                    action = episode.get_action(observation)
                    yield
                episode.log_returns(float(action == cue))
                episode.end([0, 0])


class Echo(ExternalMultiAgentEnv):
    """Agents 0 and 1 take turns to repeat the number they see. The points come at the end, out of turn."""

    def __init__(self, config):
        ExternalMultiAgentEnv.__init__(self, spaces.Discrete(3), spaces.Box(0, 1, (3,), np.float32), 1)

    def run(self):
        chance = random.Random(0)
        while True:
            episode_id, points = self.start_episode(), {0: 0, 1: 0}
            for agent in (0, 1, 0, 1):
                number = chance.randrange(3)
                action = self.get_action(episode_id, {agent: np.eye(3)[number]})[agent]
                points[agent] += action == (number + agent) % 3
            self.log_returns(episode_id, points, None, {0: True, 1: True, "__all__": True})
            self.end_episode(episode_id, {})


class Gearbox(SafeExternalEnv):
    """Five steps, with a point for each gear that exists, and an info that cannot be pickled."""

    def __init__(self, config):
        super().__init__(spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (1,), np.float32))

    def run(self):
        while True:
            with self.episode() as episode:
                for _ in range(5):
                    episode.log_returns(float(episode.get_action([0]) in (-1, 0, 1)), {"rig": {0: lambda: self}})
                episode.end([0])

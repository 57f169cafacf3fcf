"""Random programs: lists of a driver's calls, and of the moments at which the policy answers.

A program is still one if any of its calls is left out. Calls that are refused belong to it, since they must be refused
in the same way everywhere.
"""

import itertools
import random
from typing import NamedTuple

import numpy as np

AGENTS = ("fox", "hare", np.str_("owl"), 7, np.int64(8), ("cart", 1))
MOST_OPEN = 3


class Call(NamedTuple):
    """``name`` is a method of the env, or one of these two, which take no arguments:

    - ``abort`` leaves the episode's ``with`` block by an exception.
    - ``answer`` has the policy answer the episode's waiting call. Until then that call waits, in a thread of its own.
    """

    name: str
    episode: object  # For get_actions, the dict of observations by episode.
    arguments: tuple = ()
    keywords: dict = {}  # noqa: RUF012

    def __repr__(self):
        keywords = [f"{name}={value!r}" for name, value in self.keywords.items()]
        return f"{self.name}({', '.join([repr(self.episode), *map(repr, self.arguments), *keywords])})"


class _Episode:
    """Enough of an episode's state to make most calls valid."""

    def __init__(self, name):
        self.name = name
        self.waiting = False
        self.acted = []  # The agents of the last step.
        self.named, self.flagged, self.finished = set(), set(), set()


class ProgramWriter:
    """Args:
    several_agents: Values are dicts by agent.
    slow_policy: Other calls come between a question and its answer, and some answers are too late.
    """

    def __init__(self, seed, *, several_agents, slow_policy):
        self.random = random.Random(seed)
        self.several_agents, self.slow_policy = several_agents, slow_policy
        self.numbers = itertools.count(1)  # No two observations or rewards are equal, so a misplaced one shows.
        self.open = []

    def write(self, length):
        calls = []
        while len(calls) < length:
            if not self.open or (len(self.open) < MOST_OPEN and self.chance(0.1)):
                calls.append(self.start())
                continue
            episode = self.random.choice(self.open)
            if episode.waiting:
                weights = {self.answer: 12, self.log_returns: 3, self.close: 3, self.log_action: 0.5}
            else:
                weights = {self.get_action: 7, self.get_actions: 2, self.log_action: 4, self.log_returns: 10}
                weights |= {self.log_applied: 2, self.fall_back: 2 * self.slow_policy, self.close: 1.5}
            (make,) = self.random.choices(list(weights), list(weights.values()))
            calls += make(episode)
        return calls

    def chance(self, probability):
        return self.random.random() < probability

    def start(self):
        self.open.append(_Episode(f"e{next(self.numbers)}"))
        keywords = {"training_enabled": self.chance(0.8), "explore": self.slow_policy and self.chance(0.8)}
        return Call("start_episode", self.open[-1].name, (), keywords)

    def get_action(self, episode):
        return [Call("get_action", episode.name, (self.observe(episode),)), *self.wait([episode])]

    def get_actions(self, episode):
        episodes = [other for other in self.open if not other.waiting]
        return [Call("get_actions", {other.name: self.observe(other) for other in episodes}), *self.wait(episodes)]

    def wait(self, episodes):
        for episode in episodes:
            episode.waiting = True
        if self.slow_policy and self.chance(0.5):
            return []
        return [call for episode in episodes for call in self.answer(episode)]

    def answer(self, episode):
        episode.waiting = False
        return [Call("answer", episode.name)]

    def fall_back(self, episode):
        observations = self.observe(episode)
        fallback = self.by_agent(observations, self.action)
        return [Call("get_action", episode.name, (observations,), {"timeout": 0, "fallback": fallback})]

    def log_action(self, episode):
        observations = self.observe(episode)
        agents = observations if self.chance(0.5) else episode.acted  # An agent that is done may have an action.
        return [Call("log_action", episode.name, (observations, self.by_agent(agents, self.action)))]

    def log_applied(self, episode):
        return [Call("log_applied", episode.name, (self.by_agent(self.some(episode.acted), self.action),))]

    def log_returns(self, episode):
        rewarded, informed = self.some(self.agents(episode)), self.some(self.agents(episode))
        info = None
        if self.chance(0.3):
            info = self.by_agent(informed, lambda: {self.random.choice("xy"): next(self.numbers)})
            episode.named.update(informed)
        episode.named.update(rewarded)
        keywords = {}
        while self.several_agents and self.chance(0.25):
            agent = "__all__" if self.chance(0.25) else self.random.choice(AGENTS)
            keywords[f"multiagent_{self.random.choice(['done', 'terminated', 'truncated'])}_dict"] = {agent: True}
        for flags in keywords.values():
            episode.flagged.update(episode.named if "__all__" in flags else flags)
        rewards = self.by_agent(rewarded, lambda: next(self.numbers) / 4)  # Sums of quarters are exact in any order.
        return [Call("log_returns", episode.name, (rewards, info), keywords)]

    def close(self, episode):
        self.open.remove(episode)
        if self.chance(0.3):
            calls = [Call("abort", episode.name)]
        else:
            agents = self.some(self.agents(episode))
            last = self.by_agent(agents, self.observation) if self.chance(0.8) else None
            calls = [Call("end_episode", episode.name, (last,), {"truncated": self.chance(0.3)})]
        return calls + (self.log_returns(episode) if self.chance(0.1) else [])

    def observe(self, episode):
        agents = self.some(self.agents(episode))
        episode.named.update(agents)
        episode.acted = [agent for agent in agents if agent not in episode.flagged]
        if episode.acted:
            episode.finished |= episode.flagged
        return self.by_agent(agents, self.observation)

    def agents(self, episode):
        return [agent for agent in AGENTS if agent not in episode.finished or self.chance(0.1)]

    def some(self, agents):
        return self.random.sample(agents, self.random.randint(1, min(3, len(agents)))) if agents else []

    def by_agent(self, agents, make):
        return {agent: make() for agent in agents} if self.several_agents else make()

    def observation(self):
        return [next(self.numbers), self.random.randint(-99, 99), 0]

    def action(self):
        return self.random.randrange(10)


def shortened(program, fails):
    """A part of ``program`` that still ``fails``, and from which no one call can be left out."""
    size = len(program) // 2
    while size:
        length = len(program)
        for start in reversed(range(0, length, size)):
            shorter = program[:start] + program[start + size :]
            if fails(shorter):
                program = shorter
        size = size // 2 or int(len(program) < length)
    return program

"""Seeded fault injection. The faults are drawn from the seed; how threads interleave is up to the system.

An observation is (episode, time), the right action is their sum modulo 10, and each reward is 1.
"""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter

import numpy as np

from safe_external_env import (
    ActionTimeoutError,
    DriverStoppedError,
    EpisodeClosedError,
    InvalidStepError,
    SafeExternalEnv,
    TooManyEpisodesError,
)

from .clock import Call
from .envs import ACTIONS, OBSERVATIONS
from .samplers import configure, sampling

IDLE_TIMEOUT, ACTION_TIMEOUT = 0.02, 0.04


class InjectedError(Exception):
    pass


class Faulty(SafeExternalEnv):
    def __init__(self, episodes, seed, limit, on_limit, rate):
        timeouts = {"idle_timeout": IDLE_TIMEOUT, "action_timeout": ACTION_TIMEOUT}
        super().__init__(ACTIONS, OBSERVATIONS, limit, on_limit=on_limit, **timeouts)
        self.total, self.base_seed, self.limit, self.rate = episodes, seed, limit, rate
        self.numbers, self.lock = itertools.count(), threading.Lock()
        self.holding, self.most_held, self.faults = set(), 0, Counter()
        self.log = {name: np.zeros(episodes, np.int32) for name in ("started", "acted", "paid", "hooks", "ended")}

    def strikes(self, chance, fault):
        if chance.random() >= self.rate:
            return False
        with self.lock:
            self.faults[fault] += 1
        return True

    def run(self):
        for call in [Call(self.work) for _ in range(self.limit + 1)]:
            call.result(None)

    def work(self):
        while (number := next(self.numbers)) < self.total:
            chance = random.Random(self.base_seed * 10**7 + number)
            if self.strikes(chance, "dying thread"):
                Call(self.attempt, number, chance, self.vanish).result()
            else:
                self.attempt(number, chance, self.play)

    def attempt(self, number, chance, play):
        while not self.log["started"][number]:
            try:
                play(number, chance)
            except TooManyEpisodesError:
                time.sleep(0.0005)
            except (InjectedError, EpisodeClosedError, ActionTimeoutError):
                pass

    def vanish(self, number, chance):
        self.start_episode(str(number), timeout=1)
        self.began(number)
        self.turn(number, chance, 0)

    def play(self, number, chance):
        with self.episode(str(number), timeout=1) as episode:
            self.began(number)
            length = chance.randrange(4)
            for t in range(length):
                self.turn(number, chance, t)
            episode.end([number, length, 0])
        if self.strikes(chance, "late call"):
            with contextlib.suppress(EpisodeClosedError):
                episode.log_returns(100)
                raise AssertionError("a closed episode took a reward")

    def began(self, number):
        with self.lock:
            self.log["started"][number] = 1
            if not self.log["hooks"][number]:
                self.holding.add(number)
            self.most_held = max(self.most_held, len(self.holding))
        stats = self.episode_stats()
        assert stats.started == stats.open + stats.ended + stats.aborted + stats.reaped + stats.evicted

    def turn(self, number, chance, t):
        if self.strikes(chance, "bad input"):
            with contextlib.suppress(InvalidStepError):
                self.get_action(str(number), chance.choice([[np.nan, 0, 0], [0], None, "text"]))
                raise AssertionError("a bad observation was taken")
        assert self.get_action(str(number), [number, t, 0]) == (number + t) % 10
        self.log["acted"][number] += 1
        if self.strikes(chance, "driver raises"):
            raise InjectedError
        if self.strikes(chance, "frozen thread"):
            time.sleep(2 * IDLE_TIMEOUT)
        self.log_returns(str(number), 1)
        self.log["paid"][number] += 1

    def on_episode_closed(self, report):
        number = int(report.episode_id)
        with self.lock:
            self.holding.discard(number)
            self.log["hooks"][number] += 1
            self.log["ended"][number] = report.outcome == "ended"
        if self.strikes(random.Random(-1 - self.base_seed * 10**7 - number), "hook raises"):
            raise InjectedError


class Learner:
    """What arrived, and the faults on the learner's side."""

    def __init__(self, env):
        self.env, self.chance = env, random.Random(env.base_seed)
        self.log = {name: np.zeros(env.total, np.int32) for name in ("rows", "reward", "endings", "terminated")}

    def row(self, observation, reward, terminated, truncated):
        number, t = int(observation[0]), int(observation[1])
        assert t == self.log["rows"][number], f"episode {number}: step {t} is out of order"
        assert not self.log["endings"][number], f"episode {number}: a step came after the ending"
        for name, value in zip(self.log, (1, reward, terminated or truncated, terminated)):
            self.log[name][number] += value

    def hesitate(self):
        if self.chance.random() < 0.2 and self.env.strikes(self.chance, "slow policy"):
            time.sleep(1.5 * ACTION_TIMEOUT)
        return self.env.strikes(self.chance, "policy fails")

    def act(self, observation):
        return np.nan if self.hesitate() else int(observation[0] + observation[1]) % 10


def through_the_face(env, learner):
    while True:
        observation, done = env.reset()[0], False
        while not done:
            try:
                following, reward, terminated, truncated, _ = env.step(learner.act(observation))
            except InvalidStepError:
                learner.log["endings"][int(observation[0])] += 1  # The trainer gives this one up.
                break
            learner.row(observation, reward, terminated, truncated)
            observation, done = following, terminated or truncated


def through_the_base_env(env, learner):
    adapter, previous = env.to_base_env(), {}
    while True:
        observations, rewards, dones, *rest = adapter.poll()
        actions = {}
        for env_id, by_agent in observations.items():
            cut = rest[0][env_id]
            truncated = cut["__all__"] if len(rest) == 3 else cut["agent0"].get("TimeLimit.truncated", False)
            terminated = dones[env_id]["__all__"] and not truncated
            if env_id in previous:
                learner.row(previous.pop(env_id), rewards[env_id]["agent0"], terminated, truncated)
            if not (terminated or truncated):
                previous[env_id] = by_agent["agent0"]
                actions[env_id] = {"agent0": learner.act(previous[env_id])}
        with contextlib.suppress(InvalidStepError):
            adapter.send_actions(actions)


def through_the_runner(env, learner):
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.core.rl_module.torch import TorchRLModule

    class Module(TorchRLModule):
        def _forward(self, batch, **kwargs):
            if learner.hesitate():
                raise InjectedError
            return {"actions": (batch["obs"][:, 0] + batch["obs"][:, 1]).long() % 10}

    config = configure("runner").rl_module(rl_module_spec=RLModuleSpec(module_class=Module))
    with sampling("runner", env, config) as runner:
        while True:
            with contextlib.suppress(InjectedError):
                for chunk in runner.sample(num_timesteps=50):
                    last = len(chunk) - 1
                    for t, (observation, reward) in enumerate(zip(chunk.get_observations(), chunk.get_rewards())):
                        learner.row(
                            observation, reward, t == last and chunk.is_terminated, t == last and chunk.is_truncated
                        )


def inject(sampler, episodes, seed, on_limit, rate):
    """Run, check every promise that can be counted, and return the counts of faults and outcomes."""
    env = Faulty(episodes, seed, 1 if sampler == "face" else 6, on_limit, rate)
    learner = Learner(env)
    try:
        {"face": through_the_face, "base_env": through_the_base_env, "runner": through_the_runner}[sampler](
            env, learner
        )
    except DriverStoppedError as stop:
        if stop.__cause__:
            raise
    finally:
        env.close()

    stats, did, got = env.episode_stats(), env.log, learner.log
    assert env.most_held <= env.limit
    assert (stats.open, stats.started) == (0, episodes)
    assert stats.ended + stats.aborted + stats.reaped + stats.evicted == episodes
    assert (did["hooks"] == 1).all()
    assert (got["reward"] == did["paid"]).all()
    assert (got["terminated"] == did["ended"] * (did["acted"] > 0)).all()
    assert (got["rows"] == did["acted"])[did["ended"] == 1].all()
    if sampler == "runner":  # It drops an action that earned nothing and led nowhere.
        assert ((did["paid"] <= got["rows"]) & (got["rows"] <= did["acted"])).all()
    else:  # They must close an action that was chosen but never delivered.
        assert ((did["acted"] <= got["rows"]) & (got["rows"] <= did["acted"] + 1)).all()
        assert (got["endings"][got["rows"] > 0] == 1).all()
    outcomes = {name: getattr(stats, name) for name in ("ended", "aborted", "reaped", "evicted", "rejected")}
    return env.faults, Counter(outcomes, steps=int(got["rows"].sum()))

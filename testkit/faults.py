"""Seeded fault injection. The faults are drawn from the seed; how threads and tasks interleave is up to the system.

An observation is (episode, time), the right action is their sum modulo 10, and each reward is 1. A fallback, an
applied action and the runner's best action each lie at a distance of their own from the right one.
"""

import asyncio
import contextlib
import importlib.util
import itertools
import random
import threading
import time
from collections import Counter, deque

import numpy as np

from safe_external_env import (
    ActionTimeoutError,
    DriverStoppedError,
    EpisodeClosedError,
    InvalidStepError,
    SafeExternalEnv,
    TooManyEpisodesError,
    UnsupportedError,
    play,
)

from .clock import Call
from .envs import ACTIONS, OBSERVATIONS, handle
from .samplers import ALL, HAS_RUNNER, configure, sampling

IDLE_TIMEOUT, ACTION_TIMEOUT = 0.02, 0.04
LONGEST = 3
FALLBACK, APPLIED, BEST = 1, 2, 5

_ANY = ["raise", "wait", "evict"]
_LIMITS = {"play": _ANY, "face": ["wait"], "base_env": _ANY, "runner": ["raise", "evict"], "snapshot": _ANY}
_CAN_EXPORT = HAS_RUNNER and all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript")))
_AVAILABLE = ["play", *ALL, *(["snapshot"] if _CAN_EXPORT else [])]
#: The pairs of ``sampler`` and ``on_limit`` that ``inject`` can be given with the installed Ray.
CASES = [(sampler, on_limit) for sampler in _AVAILABLE for on_limit in _LIMITS.get(sampler, [])]


class InjectedError(Exception):
    pass


class Blocking:
    """An env's blocking calls in the form of an ``AsyncEpisode``, so that threads and tasks share one script."""

    def __init__(self, env, episode_id):
        self.env, self.id = env, episode_id

    def __getattr__(self, name):
        async def call(*arguments, **options):
            return getattr(self.env, "end_episode" if name == "end" else name)(self.id, *arguments, **options)

        return call


def complete(coroutine):
    """Run a coroutine that awaits only ``Blocking`` calls."""
    with contextlib.suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError("it was suspended")


class Faulty(SafeExternalEnv):
    """Half of its workers are threads, and half are tasks on the loop of ``run()``."""

    def __init__(self, sampler, episodes, seed, on_limit, rate):
        self.limit = 1 if sampler == "face" else 6
        timeouts = {"idle_timeout": IDLE_TIMEOUT, "action_timeout": ACTION_TIMEOUT}
        super().__init__(ACTIONS, OBSERVATIONS, self.limit, on_limit=on_limit, **timeouts)
        self.total, self.base_seed, self.rate = episodes, seed, rate
        self.refuses = sampler in ("face", "base_env")
        self.best = BEST if sampler == "runner" else 0
        self.numbers, self.lock = itertools.count(), threading.Lock()
        self.holding, self.most_held, self.faults = set(), 0, Counter()
        names = ("started", "acted", "paid", "late", "applied", "hooks", "ended", "reported steps", "reported reward")
        self.log = {name: np.zeros(episodes, np.int32) for name in names}
        self.motor = np.full((episodes, LONGEST + 1), -1, np.int8)

    def strikes(self, chance, fault):
        if chance.random() >= self.rate:
            return False
        with self.lock:
            self.faults[fault] += 1
        return True

    async def run(self):
        threads = [asyncio.to_thread(self.thread) for _ in range(self.limit // 2 + 1)]
        await asyncio.gather(*threads, *(self.task() for _ in range((self.limit + 1) // 2)))

    def draw(self):
        while (number := next(self.numbers)) < self.total:
            yield number, random.Random(self.base_seed * 10**7 + number)

    def thread(self):
        for number, chance in self.draw():
            if self.strikes(chance, "dying thread"):
                Call(complete, self.attempt(number, chance, self.vanish, pause)).result()
            else:
                complete(self.attempt(number, chance, self.in_a_thread, pause))

    async def task(self):
        for number, chance in self.draw():
            await self.attempt(number, chance, self.in_a_task, asyncio.sleep)

    async def attempt(self, number, chance, drive, sleep):
        explore = not self.strikes(chance, "explore=False")
        while not (self.log["started"][number] or self.log["hooks"][number]):
            try:
                await drive(number, chance, explore)
            except TooManyEpisodesError:
                await sleep(0.0005)
            except UnsupportedError:
                assert self.refuses
                assert not explore
                explore = True
            except (InjectedError, EpisodeClosedError, ActionTimeoutError):
                pass

    async def vanish(self, number, chance, explore):
        self.start_episode(str(number), timeout=1, explore=explore)
        self.began(number, explore)
        await self.turn(Blocking(self, str(number)), chance, 0, explore, pause)

    async def in_a_thread(self, number, chance, explore):
        with self.episode(str(number), timeout=1, explore=explore) as episode:
            await self.turns(Blocking(self, episode.id), chance, explore, pause)
        if self.strikes(chance, "late call"):
            with contextlib.suppress(EpisodeClosedError):
                episode.log_returns(100)
                raise AssertionError("a closed episode took a reward")

    async def in_a_task(self, number, chance, explore):
        async def drive():
            async with self.episode(str(number), timeout=1, explore=explore) as episode:
                await self.turns(episode, chance, explore, asyncio.sleep)

        task = asyncio.create_task(drive())
        if self.strikes(chance, "cancelled task"):
            for _ in range(chance.randrange(12)):
                await asyncio.sleep(0)
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def began(self, number, explore):
        assert explore or not self.refuses
        with self.lock:
            self.log["started"][number] = 1
            if not self.log["hooks"][number]:
                self.holding.add(number)
            self.most_held = max(self.most_held, len(self.holding))
        stats = self.episode_stats()
        assert stats.started == stats.open + stats.ended + stats.aborted + stats.reaped + stats.evicted

    async def turns(self, episode, chance, explore, sleep):
        self.began(int(episode.id), explore)
        length = chance.randrange(LONGEST + 1)
        for t in range(length):
            await self.turn(episode, chance, t, explore, sleep)
        await episode.end([int(episode.id), length, 0])

    async def turn(self, episode, chance, t, explore, sleep):
        number = int(episode.id)
        observation, right = [number, t, 0], number + t
        if self.strikes(chance, "bad input"):
            with contextlib.suppress(InvalidStepError):
                await chance.choice(
                    [
                        lambda: episode.get_action(chance.choice([[np.nan, 0, 0], [0], None, "text"])),
                        lambda: episode.get_action(observation, timeout=1, fallback=10),
                        lambda: episode.log_applied(np.nan if t else 0),
                    ]
                )()
                raise AssertionError("bad input was taken")
        options = {}
        if self.strikes(chance, "short timeout"):
            options = {"timeout": chance.choice([0, 0.001])}
        elif self.strikes(chance, "timeout with a fallback"):
            options = {"timeout": chance.choice([0, 0.0002, 0.001]), "fallback": (right + FALLBACK) % 10}
            if self.refuses:
                with contextlib.suppress(UnsupportedError):
                    await episode.get_action(observation, **options)
                    raise AssertionError("a fallback was taken")
                options = {}
        action = self.motor[number, t] = await episode.get_action(observation, **options)
        late = action == options.get("fallback")
        assert late or action == (right + (0 if explore else self.best)) % 10
        self.log["acted"][number] += 1
        self.log["late"][number] += late
        if self.strikes(chance, "applied action"):
            await episode.log_applied((right + APPLIED) % 10)
            self.motor[number, t] = (right + APPLIED) % 10
            self.log["applied"][number] += 1
        if self.strikes(chance, "driver raises"):
            raise InjectedError
        if self.strikes(chance, "frozen driver"):
            await sleep(2 * IDLE_TIMEOUT)
        await episode.log_returns(1)
        self.log["paid"][number] += 1

    def on_episode_closed(self, report):
        number = int(report.episode_id)
        with self.lock:
            self.holding.discard(number)
            self.log["hooks"][number] += 1
            self.log["ended"][number] = report.outcome == "ended"
            self.log["reported steps"][number], self.log["reported reward"][number] = report.steps, report.total_reward
        if self.strikes(random.Random(-1 - self.base_seed * 10**7 - number), "hook raises"):
            raise InjectedError


async def pause(seconds):
    time.sleep(seconds)


class Learner:
    """What arrived, and the faults on the learner's side."""

    def __init__(self, env):
        self.env, self.chance = env, random.Random(env.base_seed)
        names = ("rows", "reward", "endings", "terminated", "applied", "undelivered")
        self.log = {name: np.zeros(env.total, np.int32) for name in names}
        self.actions = np.full_like(env.motor, -1)
        self.struck = np.zeros(env.total, bool)  # The policy failed on a step of the episode.

    def row(self, observation, reward, terminated, truncated, info):
        number, t = int(observation[0]), int(observation[1])
        assert t == self.log["rows"][number], f"episode {number}: step {t} is out of order"
        assert not self.log["endings"][number], f"episode {number}: a step came after the ending"
        marks = ("applied_action" in info, info.get("action_applied") is False)
        for name, value in zip(self.log, (1, reward, terminated or truncated, terminated, *marks)):
            self.log[name][number] += value

    def hesitate(self):
        if self.chance.random() < 0.2 and self.env.strikes(self.chance, "slow policy"):
            time.sleep(1.5 * ACTION_TIMEOUT)

    def fails(self):
        self.hesitate()
        return self.env.strikes(self.chance, "policy fails")

    def act(self, observation):
        return np.nan if self.fails() else int(observation[0] + observation[1]) % 10


def through_play(env, learner):
    """A policy that fails would end ``play``, so this one is only slow."""
    play(env, lambda observation: learner.hesitate() or int(observation[0] + observation[1]) % 10)


def through_the_face(env, learner):
    while True:
        observation, done = env.reset()[0], False
        while not done:
            try:
                following, reward, terminated, truncated, info = env.step(learner.act(observation))
            except InvalidStepError:
                learner.log["endings"][int(observation[0])] += 1  # The trainer gives this one up.
                break
            learner.row(observation, reward, terminated, truncated, info)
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
                info = rest[-2][env_id]["agent0"]
                learner.row(previous.pop(env_id), rewards[env_id]["agent0"], terminated, truncated, info)
            if not (terminated or truncated):
                previous[env_id] = by_agent["agent0"]
                actions[env_id] = {"agent0": learner.act(previous[env_id])}
        with contextlib.suppress(InvalidStepError):
            adapter.send_actions(actions)


def through_the_runner(env, learner):
    from ray.rllib.connectors.connector_v2 import ConnectorV2
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.core.rl_module.torch import TorchRLModule

    recent = deque(maxlen=2)  # A round has one pass for episodes that explore, and one for those that do not.

    class Note(ConnectorV2):
        def __call__(self, *, batch, episodes, **kwargs):
            recent.append([int(episode.get_observations(-1)[0]) for episode in episodes])
            return batch

    class Module(TorchRLModule):
        def _forward_exploration(self, batch, shift=0, **kwargs):
            if learner.fails():
                learner.struck[[number for numbers in recent for number in numbers]] = True
                raise InjectedError
            return {"actions": (batch["obs"][:, 0].long() + batch["obs"][:, 1].long() + shift) % 10}

        def _forward_inference(self, batch, **kwargs):
            return self._forward_exploration(batch, BEST)

    config = configure("runner").rl_module(rl_module_spec=RLModuleSpec(module_class=Module))
    read_the_runner(env, learner, config.env_runners(env_to_module_connector=lambda *args, **kwargs: Note()))


def through_a_snapshot(env, learner):
    """Threads decide for themselves, and tasks wait for the runner. An exported policy has no faults to inject."""
    import torch
    from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.core.rl_module.torch import TorchRLModule

    class Module(TorchRLModule):
        def setup(self):
            self.action_dist_cls = TorchCategorical

        def _forward(self, batch, **kwargs):
            right = batch["obs"][:, :2].sum(1, keepdim=True).long() % 10
            return {"action_dist_inputs": 100.0 * (right == torch.arange(10))}

    config = configure("runner").rl_module(rl_module_spec=RLModuleSpec(module_class=Module))
    read_the_runner(env, learner, config, snapshot=True)


def read_the_runner(env, learner, config, snapshot=False):
    with sampling("runner", env, config) as runner:
        while True:
            learner.hesitate()  # An update, through which the callers wait.
            with contextlib.suppress(InjectedError):
                for chunk in runner.sample(num_timesteps=50):
                    for t, observation in enumerate(chunk.get_observations()[:-1]):
                        last = t == len(chunk) - 1
                        ending = (last and chunk.is_terminated, last and chunk.is_truncated)
                        learner.row(observation, chunk.get_rewards(t), *ending, chunk.get_infos(t + 1))
                        learner.actions[int(observation[0]), int(observation[1])] = chunk.get_actions(t)
            assert (handle(env).step_queue.decider is not None) == snapshot


ROUTES = {
    "play": through_play,
    "face": through_the_face,
    "base_env": through_the_base_env,
    "runner": through_the_runner,
    "snapshot": through_a_snapshot,
}


def inject(sampler, episodes, seed, on_limit, rate):
    """Run, check every promise that can be counted, and return the counts of faults and outcomes."""
    env = Faulty(sampler, episodes, seed, on_limit, rate)
    learner = Learner(env)
    try:
        ROUTES[sampler](env, learner)
    except DriverStoppedError as stop:
        if stop.__cause__:
            raise
    finally:
        env.close()

    stats, did, got = env.episode_stats(), env.log, learner.log
    assert env.most_held <= env.limit
    assert (stats.open, stats.started) == (0, episodes)
    assert stats.ended + stats.aborted + stats.reaped + stats.evicted == episodes
    assert stats.late_actions == did["late"].sum()
    for_each(did["hooks"] == 1)
    for_each(did["reported steps"] == did["acted"])
    for_each(did["reported reward"] == did["paid"])
    outcomes = Counter({name: getattr(stats, name) for name in ("ended", "aborted", "reaped", "evicted", "rejected")})
    outcomes.update(actions=int(did["acted"].sum()), fallbacks=stats.late_actions, rows=int(got["rows"].sum()))
    if sampler == "play":
        return env.faults, outcomes

    # A row needs the policy's outputs. If a fallback let the driver go on past a step on which the policy then
    # failed, the episode is cut short there.
    cut = learner.struck & (did["late"] > 0) & (got["reward"] < did["paid"])
    outcomes["cut short by a failed policy"] = int(cut.sum())
    for_each(cut | (got["reward"] == did["paid"]))
    for_each(cut | (got["terminated"] == did["ended"] * (did["acted"] > 0)))
    for_each(cut | (got["rows"] == did["acted"]) | (did["ended"] == 0))
    if env.refuses:  # They must close an action that was chosen but never delivered.
        for_each(got["rows"] == did["acted"] + got["undelivered"])
        for_each((got["endings"] == 1) | (got["rows"] == 0))
        for_each(got["applied"] == did["applied"])
    else:  # It drops an action that earned nothing and led nowhere.
        for_each((cut | (did["paid"] <= got["rows"])) & (got["rows"] <= did["acted"]))
        for_each(((learner.actions == env.motor) | (learner.actions == -1)).all(axis=1))
    return env.faults, outcomes


def for_each(holds):
    assert holds.all(), f"not for the episodes {np.flatnonzero(~holds)}"

"""Many drivers of one env at once: thousands of tasks, or threads that switch as often as Python allows."""

import asyncio
import sys
import threading
from collections import Counter

import pytest

from safe_external_env import DriverStoppedError, SafeExternalEnv

from . import samplers
from .clock import Call
from .envs import ACTIONS, OBSERVATIONS, Rig, obs

SOLO = "agent0"  # The old API stack's id for the only agent.


class Crowd(SafeExternalEnv):
    """``count`` episodes that are all open at once, each in a task of its own."""

    def __init__(self, count, steps=2):
        super().__init__(ACTIONS, OBSERVATIONS)
        self.count, self.steps, self.most_threads, self.hooks = count, steps, 0, 0

    async def run(self):
        all_open = asyncio.Event()
        await asyncio.gather(*(self.one(number, all_open) for number in range(self.count)))

    async def one(self, number, all_open):
        async with self.episode() as episode:
            if self.episode_stats().open == self.count:
                all_open.set()
            await all_open.wait()
            for _ in range(self.steps):
                await episode.get_action(obs(number))
                await episode.log_returns(1)
                self.most_threads = max(self.most_threads, threading.active_count())
            await episode.end(obs(number))

    async def on_episode_closed(self, report):
        self.hooks += 1
        self.most_threads = max(self.most_threads, threading.active_count())


def serve_a_crowd(count, steps=2):
    """Returns how many threads it added at most, and the size of each forward pass."""
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    passes = []

    class Count(ConnectorV2):
        def __call__(self, *, batch, episodes, **kwargs):
            passes.append(len(episodes))
            return batch

    env = Crowd(count, steps)
    config = samplers.configure("runner").env_runners(module_to_env_connector=lambda *args, **kwargs: Count())
    with samplers.sampling("runner", env, config) as runner:
        before = threading.active_count()
        with pytest.raises(DriverStoppedError):
            while True:
                runner.sample()
    assert (env.episode_stats().ended, env.hooks, sum(passes)) == (count, count, count * steps)
    return env.most_threads - before, passes


def sixteen_threads(episodes):
    interval = sys.getswitchinterval()

    def work(thread):
        for number in range(thread * episodes, (thread + 1) * episodes):
            with env.episode() as episode:
                for _ in range(2):
                    assert episode.get_action(obs(number)) == number % 10
                    episode.log_returns(number)
                episode.end(obs(number))

    seen, earned, ended = Counter(), Counter(), Counter()
    sys.setswitchinterval(1e-6)
    try:
        with Rig() as env:
            adapter, calls = env.to_base_env(), [Call(work, thread) for thread in range(16)]
            while len(ended) < 16 * episodes:
                observations, rewards, dones, *_ = adapter.poll()
                numbers = {env_id: int(by_agent[SOLO][0]) for env_id, by_agent in observations.items()}
                for env_id, number in numbers.items():
                    seen[number] += 1
                    earned[number] += rewards[env_id][SOLO]
                    ended.update([number] * dones[env_id]["__all__"])
                adapter.send_actions({env_id: {SOLO: number % 10} for env_id, number in numbers.items()})
            for call in calls:
                call.result()
    finally:
        sys.setswitchinterval(interval)
    assert all((seen[n], earned[n], ended[n]) == (3, 2 * n, 1) for n in range(16 * episodes))

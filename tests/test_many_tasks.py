import asyncio
import threading

import pytest

from safe_external_env import DriverStoppedError, SafeExternalEnv, play
from safe_external_env.core.threads import RESERVE_SIZE
from testkit import samplers
from testkit.envs import ACTIONS, OBSERVATIONS, obs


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


def test_five_thousand_episodes_under_play_take_no_thread_of_their_own():
    env, before = Crowd(5_000, steps=1), threading.active_count()
    assert play(env, lambda observation: 0).ended == env.hooks == 5_000
    assert env.most_threads - before <= 3 + RESERVE_SIZE


@samplers.needs_runner
def test_tasks_share_forward_passes():
    threads, passes = serve_a_crowd(500)
    assert threads <= 4 + RESERVE_SIZE
    assert len(passes) <= 100

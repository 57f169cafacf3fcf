"""A 100 Hz loop whose policy stalls for 50 ms on one step in fifty: how late the fallback comes, and what is lost.

Each command is timed from when its tick was due, so a late wake-up counts too.
"""

import argparse
import asyncio
import contextlib
import itertools
import queue
import time

import numpy as np

from safe_external_env import DriverStoppedError, SafeExternalEnv, play
from testkit import samplers
from testkit.envs import ACTIONS, OBSERVATIONS, obs
from testkit.schedule import Schedule

HERTZ, TIMEOUT, STALL, STALL_EVERY, LENGTH = 100, 0.005, 0.05, 50, 100


class Loop(SafeExternalEnv):
    def __init__(self, episodes):
        super().__init__(ACTIONS, OBSERVATIONS, action_timeout=1)
        self.count, self.schedule = episodes, Schedule(HERTZ)

    def run(self):
        for _ in range(self.count):
            with self.episode() as episode:
                for tick in self.schedule.ticks(LENGTH):
                    episode.get_action(obs(tick), timeout=TIMEOUT, fallback=0)
                    self.schedule.acted()
                    episode.log_returns(1.0)
                episode.end(obs(LENGTH))


class AsyncLoop(Loop):
    async def run(self):
        for _ in range(self.count):
            async with self.episode() as episode:
                async for tick in self.schedule.async_ticks(LENGTH):
                    await episode.get_action(obs(tick), timeout=TIMEOUT, fallback=0)
                    self.schedule.acted()
                    await episode.log_returns(1.0)
                await episode.end(obs(LENGTH))


def stall(calls=itertools.count(1)):  # noqa: B008 (one count for the whole run)
    if next(calls) % STALL_EVERY == 0:
        time.sleep(STALL)


def under_play(env):
    play(env, lambda observation: stall() or 1)


def under_the_runner(env):
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    class Stall(ConnectorV2):
        def __call__(self, *, batch, **kwargs):
            stall()
            return batch

    config = samplers.configure("runner").env_runners(module_to_env_connector=lambda *args, **kwargs: Stall())
    with samplers.sampling("runner", env, config) as runner, contextlib.suppress(DriverStoppedError):
        while True:
            runner.sample(num_timesteps=200)


def bare_thread(ticks):
    """The floor: on each tick, a wait for a queue that stays empty."""
    schedule, empty = Schedule(HERTZ), queue.SimpleQueue()
    for _ in schedule.ticks(ticks):
        with contextlib.suppress(queue.Empty):
            empty.get(timeout=TIMEOUT)
        schedule.acted()
    return schedule


async def bare_task(ticks):
    """The floor of asyncio, whose timers are rounded up to whole milliseconds on Linux."""
    schedule = Schedule(HERTZ)
    async for _ in schedule.async_ticks(ticks):
        await asyncio.sleep(TIMEOUT)
        schedule.acted()
    return schedule


def describe(schedule):
    """Of every tick that had no command by its timeout, whether a fallback or the policy's action came after."""
    lateness = 1e3 * (np.array(schedule.delays) - TIMEOUT)
    p50, p99, worst = np.percentile(lateness[lateness > 0], [50, 99, 100])
    return (
        f"{np.sum(lateness > 0)} commands after the timeout, by {p50:.2f} ms at p50, {p99:.2f} at p99, {worst:.2f} at "
        f"worst; {schedule.late_share:.2%} of ticks late"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each of the three cases")
    episodes = max(1, round(parser.parse_args().seconds * HERTZ / LENGTH))
    ticks = 10 * episodes  # About as many as will have a fallback.
    print(
        f"floor: {describe(bare_thread(ticks))}\nfloor, asyncio: {describe(asyncio.run(bare_task(ticks)))}", flush=True
    )
    cases = [("play", Loop, under_play), ("play, asyncio", AsyncLoop, under_play)]
    if samplers.HAS_RUNNER:
        cases.append(("runner", Loop, under_the_runner))
    for name, kind, serve in cases:
        env = kind(episodes)
        serve(env)
        stats = env.episode_stats()
        print(
            f"{name}: {episodes - stats.ended} of {episodes} episodes lost; {stats.late_actions} fallbacks; "
            f"{describe(env.schedule)}",
            flush=True,
        )


if __name__ == "__main__":
    main()

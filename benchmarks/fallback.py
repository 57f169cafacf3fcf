"""A 100 Hz loop whose policy stalls for 50 ms on one step in fifty: how late the fallback comes, and what is lost."""

import argparse
import asyncio
import contextlib
import itertools
import queue
import time

import numpy as np

from safe_external_env import DriverStoppedError, SafeExternalEnv, play
from tests.support import samplers
from tests.support.envs import ACTIONS, OBSERVATIONS, obs

PERIOD, TIMEOUT, STALL, STALL_EVERY, LENGTH = 0.01, 0.005, 0.05, 50, 100
TARGET = 0.001


class Loop(SafeExternalEnv):
    def __init__(self, seconds, **options):
        super().__init__(ACTIONS, OBSERVATIONS, action_timeout=1, **options)
        self.count, self.lateness = max(1, round(seconds / PERIOD / LENGTH)), []

    def run(self):
        for _ in range(self.count):
            with self.episode() as episode:
                for t in range(LENGTH):
                    with self.measured():
                        episode.get_action(obs(t), timeout=TIMEOUT, fallback=0)
                    episode.log_returns(1.0)
                    time.sleep(until_the_next_tick())
                episode.end(obs(LENGTH))

    @contextlib.contextmanager
    def measured(self):
        before, began = self.episode_stats().late_actions, time.perf_counter()
        yield
        took = time.perf_counter() - began
        if self.episode_stats().late_actions > before:
            self.lateness.append(took - TIMEOUT)


class AsyncLoop(Loop):
    async def run(self):
        for _ in range(self.count):
            async with self.episode() as episode:
                for t in range(LENGTH):
                    with self.measured():
                        await episode.get_action(obs(t), timeout=TIMEOUT, fallback=0)
                    await episode.log_returns(1.0)
                    await asyncio.sleep(until_the_next_tick())
                await episode.end(obs(LENGTH))


def until_the_next_tick():
    return PERIOD - time.monotonic() % PERIOD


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


def bare_lateness():
    """The floor on this machine: a wait for a queue that stays empty."""
    began = time.perf_counter()
    with contextlib.suppress(queue.Empty):
        queue.SimpleQueue().get(timeout=TIMEOUT)
    return time.perf_counter() - began - TIMEOUT


def describe(lateness):
    return "late by {:.2f} ms at p50, {:.2f} at p99, {:.2f} at worst".format(
        *1000 * np.percentile(lateness, [50, 99, 100])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each of the three cases")
    seconds = parser.parse_args().seconds
    print(f"A bare wait: {describe([bare_lateness() for _ in range(300)])}", flush=True)
    cases = [("play", Loop, under_play), ("play, asyncio", AsyncLoop, under_play)]
    if samplers.HAS_RUNNER:
        cases.append(("runner", Loop, under_the_runner))
    for name, kind, serve in cases:
        env = kind(seconds)
        serve(env)
        met = np.percentile(env.lateness, 99) <= TARGET
        print(
            f"{name}: {env.count - env.episode_stats().ended} of {env.count} episodes lost; {len(env.lateness)} "
            f"fallbacks, {describe(env.lateness)}; target 1 ms at p99: {'met' if met else 'MISSED'}",
            flush=True,
        )


if __name__ == "__main__":
    main()

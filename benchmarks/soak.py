"""Long runs, with the remote runners' private memory sampled as they go."""

import argparse
import ctypes
import random
import sys
import time

import numpy as np
import psutil
import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.dqn import DQNConfig

from examples import self_play
from safe_external_env import ExternalEnvRunner, SafeExternalEnv
from safe_external_env.core.history import MAX_REMEMBERED_IDS

CAPACITY = 3_000
MEASURES = ("Resident MB with a batch in hand", "Resident MB between batches", "MB of malloc in use", "Python blocks")


class Cameras(SafeExternalEnv):
    """Eight concurrent episodes of frames. A tenth are walked away from, and left to the reaper."""

    def __init__(self, config):
        super().__init__(Discrete(4), Box(0, 1, (84, 84, 4), np.float32), idle_timeout=2)

    def run(self):
        frames = np.random.default_rng(0).random((16, 84, 84, 4), np.float32)
        steps_left = {}
        while True:
            while len(steps_left) < 8:
                steps_left[self.start_episode()] = random.randrange(1, 12)
            for episode_id in self.get_actions({episode_id: random.choice(frames) for episode_id in steps_left}):
                self.log_returns(episode_id, random.random())
                steps_left[episode_id] -= 1
                if not steps_left[episode_id]:
                    del steps_left[episode_id]
                    if random.random() > 0.1:
                        self.end_episode(episode_id, random.choice(frames))


def replay():
    return (
        DQNConfig()
        .environment(Cameras)
        .env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=2, rollout_fragment_length=128)
        .training(replay_buffer_config={"type": "PrioritizedEpisodeReplayBuffer", "capacity": CAPACITY})
        .rl_module(model_config={"conv_filters": [[4, 8, 4], [4, 4, 4]], "head_fcnet_hiddens": [16]})
    )


def turns():
    return self_play.configure().env_runners(num_env_runners=1).training(num_epochs=1)


def resident():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6  # Less Ray's shared object store.


def note_peak(*, env_runner, **_):
    env_runner.peak = max(getattr(env_runner, "peak", 0), resident())


def inspect(runner):
    """Between batches, resident memory depends on what malloc gives back. The other three do not."""

    class Heap(ctypes.Structure):  # glibc's struct mallinfo2
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    counts, peak, runner.peak = mallinfo().counts, runner.peak, 0
    in_use = counts[4] + counts[7]  # Mapped blocks, and blocks in the arenas.
    return (peak, resident(), in_use / 1e6, sys.getallocatedblocks()), runner.env.episode_stats()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("soak", choices=["replay", "self-play"])
    parser.add_argument("--minutes", type=float, default=10, help="how long to go on after the warm-up")
    options = parser.parse_args()
    ray.init(num_cpus=4, include_dashboard=False)
    algorithm = (replay if options.soak == "replay" else turns)().callbacks(on_sample_end=note_peak).build_algo()
    points, began, warm, printed = [], time.monotonic(), None, 0
    while warm is None or time.monotonic() - warm < 60 * options.minutes:
        steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        memories, stats = zip(*algorithm.env_runner_group.foreach_env_runner(inspect, local_env_runner=False))
        memory = np.sum(memories, axis=0)
        # Warm is when all that has a bound has reached it: the replay buffer, and the memory of closed ids.
        if warm is None and steps > CAPACITY and all(s.started - s.open > 1.5 * MAX_REMEMBERED_IDS for s in stats):
            warm = time.monotonic()
        if warm:
            points.append((steps, *memory))
        if time.monotonic() - printed > 60:
            printed = time.monotonic()
            print(f"{printed - began:4.0f} s, {steps:.0f} steps, {memory[:3].round(1)} MB", flush=True)
    algorithm.stop()
    steps, *series = np.array(points).T
    print(f"Warm-up: {warm - began:.0f} s, {steps[0]:.0f} steps. Then {steps[-1] - steps[0]:.0f} steps more.")
    print("Target: resident memory grows by less than 1 MB for 100,000 steps.")
    for name, values in zip(MEASURES, series):
        slope = 1e5 * np.polyfit(steps, values, 1)[0]
        print(f"{name}: {values[0]:.1f} to {values[-1]:.1f}, at most {values.max():.1f}; fitted growth {slope:.2f}")
    print(*stats, sep="\n")


if __name__ == "__main__":
    main()

"""The time and memory of ``build_algo()`` by the swap alone, each in a fresh process. Run ``steps --build``."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from .steps_against import PACKAGE, ROOT, unpack


def measure(folder, snapshots):
    """Seconds, seconds of CPU, and the growth of resident memory in MB, with the package from ``folder``."""
    os.environ["SAFE_EXTERNAL_ENV_SNAPSHOTS"] = str(int(snapshots))
    sys.path.insert(0, str(folder))
    import ray
    from gymnasium.spaces import Box, Discrete
    from ray.rllib.algorithms.ppo import PPOConfig

    from safe_external_env import ExternalEnv

    assert Path(sys.modules[PACKAGE].__file__).is_relative_to(folder)

    class Idle(ExternalEnv):
        def __init__(self, config):
            super().__init__(Discrete(2), Box(-1, 1, (4,)))

    def readings():
        return time.perf_counter(), time.process_time(), psutil.Process().memory_info().rss / 1e6

    ray.init(num_cpus=1, include_dashboard=False)
    config = PPOConfig().environment(Idle).env_runners(num_env_runners=0)
    before = readings()
    algorithm = config.build_algo()
    after = readings()
    algorithm.stop()
    ray.shutdown()
    return [late - early for early, late in zip(before, after)]


def in_a_fresh_process(*arguments):
    # A spawned process would first import the main module, and with it this tree's package.
    main = sys.modules["__main__"]
    sys.modules["__main__"] = sys.modules[__name__]
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, *arguments).result()
    finally:
        sys.modules["__main__"] = main


def compare(commit, rounds):
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, folder)
        contenders = {commit: (folder, True), "this tree": (ROOT, False), "this tree, with onnx": (ROOT, True)}
        results = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, arguments in contenders.items():
                results[name].append(in_a_fresh_process(*arguments))
    for name, own in results.items():
        seconds, cpu, megabytes = map(statistics.median, zip(*own))
        print(f"build_algo(), {name}: {seconds:.1f} s; {cpu:.1f} s of CPU; {megabytes:.0f} MB more")

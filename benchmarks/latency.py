"""How long a fixed-rate driver waits for its actions on one remote runner, while PPO trains by default."""

import argparse
import os
import time
from array import array

import numpy as np
import psutil
import ray
import torch
from loop_rate_limiters import RateLimiter
from ray.rllib.algorithms.ppo import PPOConfig

from safe_external_env import ExternalEnvRunner, SafeExternalEnv

from .steps import BOX, OBSERVATIONS, observe


class Loop(SafeExternalEnv):
    def __init__(self, config):
        for thread in os.listdir("/proc/self/task") if config["core"] is not None else ():
            os.sched_setaffinity(int(thread), {config["core"]})
        self.hertz, self.waits = config["hertz"], array("d")
        super().__init__(BOX, OBSERVATIONS, max_concurrent=1, realtime=config["realtime"])

    def run(self):
        tick = RateLimiter(self.hertz, warn=False)
        while True:
            with self.episode() as episode:
                for t in range(200):
                    tick.sleep()
                    began = time.perf_counter()
                    action = episode.get_action(observe(t))
                    self.waits.append(time.perf_counter() - began)
                    episode.log_returns(-abs(action[0]))
                episode.end(observe(200), truncated=True)


def measure(hertz, realtime, updates, core):
    config = PPOConfig().environment(Loop, env_config={"hertz": hertz, "realtime": realtime, "core": core})
    algorithm = config.env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=1).build_algo()
    stolen = psutil.cpu_times().steal
    try:
        for _ in range(updates):
            dropped = algorithm.train()["env_runners"]["external_env"]["steps_dropped"]
        [waits] = algorithm.env_runner_group.foreach_env_runner(lambda r: r.env.waits[:], local_env_runner=False)
    finally:
        algorithm.stop()
    milliseconds = 1e3 * np.array(waits)
    p50, p99 = np.percentile(milliseconds, [50, 99])
    print(
        f"{hertz} Hz, realtime={realtime}, {updates} updates, {len(waits)} actions: p50 {p50:.2f} ms, "
        f"p99 {p99:.2f} ms, worst {milliseconds.max():.1f} ms, "
        f"{np.mean(milliseconds > 1e3 / hertz):.3%} longer than a tick, {dropped:.0f} steps dropped; "
        f"the hypervisor took {psutil.cpu_times().steal - stolen:.2f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--hertz", type=int, nargs="+", default=[250, 500])
    parser.add_argument("--no-pinning", action="store_true", help="let the system place the processes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("RAY_worker_niceness", "0")
    core = None
    if not options.no_pinning:  # The learner and Ray's own processes inherit the other cores.
        *others, core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, others)
    ray.init(num_cpus=2, include_dashboard=False)
    print("Target at 250 Hz with realtime: at most 0.2% longer than a tick, and none longer than 25 ms.")
    for hertz in options.hertz:
        measure(hertz, True, options.updates, core)
    measure(options.hertz[0], False, 2, core)


if __name__ == "__main__":
    main()

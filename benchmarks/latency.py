"""How long a fixed-rate driver waits for its actions on one remote runner, while PPO trains by default."""

import argparse
import os
import resource
import time
from array import array

import numpy as np
import psutil
import ray
import torch
from loop_rate_limiters import RateLimiter
from ray.rllib.algorithms.ppo import PPOConfig

from safe_external_env import ExternalEnvRunner, SafeExternalEnv

from .steps import BOX, OBSERVATIONS, Connectors, observe

PATHS = {"snapshot": ExternalEnvRunner, "connectors": Connectors}


def context_switches():
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


class Loop(SafeExternalEnv):
    def __init__(self, config):
        for thread in os.listdir("/proc/self/task") if config["core"] is not None else ():
            os.sched_setaffinity(int(thread), {config["core"]})
        self.hertz, self.waits, self.began = config["hertz"], array("d"), None
        self.paused_by_host = 0  # Late actions during which this thread neither waited nor gave way to another.
        super().__init__(BOX, OBSERVATIONS, max_concurrent=1, realtime=config["realtime"])

    def run(self):
        tick, self.began = RateLimiter(self.hertz, warn=False), time.perf_counter()
        while True:
            with self.episode() as episode:
                for t in range(200):
                    tick.sleep()
                    before, began = context_switches(), time.perf_counter()
                    action = episode.get_action(observe(t))
                    self.waits.append(time.perf_counter() - began)
                    self.paused_by_host += self.waits[-1] > 1 / self.hertz and context_switches() == before
                    episode.log_returns(-abs(action[0]))
                episode.end(observe(200), truncated=True)


def measure(path, hertz, updates, core, options):
    settings = {"hertz": hertz, "realtime": not options.no_realtime, "core": core}
    config = PPOConfig().environment(Loop, env_config=settings).training(num_epochs=options.epochs)
    algorithm = config.env_runners(env_runner_cls=PATHS[path], num_env_runners=1).build_algo()
    stolen = psutil.cpu_times().steal
    try:
        for _ in range(updates):
            health = algorithm.train()["env_runners"]["external_env"]
        [(waits, paused, seconds)] = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: (runner.env.waits[:], runner.env.paused_by_host, time.perf_counter() - runner.env.began),
            local_env_runner=False,
        )
    finally:
        algorithm.stop()
    assert health[f"actions_from_{path}"] > 0.9 * sum(health[f"actions_from_{name}"] for name in PATHS), health
    milliseconds = 1e3 * np.array(waits)
    (p50, p99), late = np.percentile(milliseconds, [50, 99]), np.mean(milliseconds > 1e3 / hertz)
    print(
        f"{hertz} Hz, {path}, {updates} updates, {len(waits)} actions at {len(waits) / seconds:.0f} a second: "
        f"p50 {p50:.3f} ms, p99 {p99:.3f} ms, worst {milliseconds.max():.1f} ms, {late:.3%} longer than a tick "
        f"({paused / len(waits):.3%} with no context switch), "
        f"{health['steps_dropped']:.0f} steps dropped; the hypervisor took {psutil.cpu_times().steal - stolen:.2f} s",
        flush=True,
    )
    return p50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hertz", type=int, nargs="+", default=[1000, 2000])
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--connector-updates", type=int, default=2, help="for the comparison; 0 leaves it out")
    parser.add_argument("--epochs", type=int, default=PPOConfig().num_epochs, help="fewer make an update shorter")
    parser.add_argument("--no-pinning", action="store_true", help="let the system place the processes")
    parser.add_argument("--no-realtime", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("RAY_worker_niceness", "0")
    core = None
    if not options.no_pinning:  # The learner and Ray's own processes inherit the other cores.
        *others, core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, others)
    ray.init(num_cpus=2, include_dashboard=False)
    print("Target at 1000 Hz: at most 0.1% longer than a tick, and a p50 of at most 0.25 of the connectors'.")
    for hertz in options.hertz:
        p50 = measure("snapshot", hertz, options.updates, core, options)
        if options.connector_updates:
            baseline = measure("connectors", hertz, options.connector_updates, core, options)
            print(f"{hertz} Hz: ratio of p50 {p50 / baseline:.3f}", flush=True)


if __name__ == "__main__":
    main()

"""How many ticks of a fixed-rate driver are late while PPO trains by default, beside a loop with no library.

The learner has all cores but one, and the driver has that one. The floor is the same loop with nothing in it. It runs
on the driver's core before and after each set-up, while the other cores are kept busy. Were it to run at the same
time, the library's threads would delay it too, and make the ratio look better.
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import socket
import sys
import threading
import time

import numpy as np
from gymnasium import spaces

from testkit.schedule import Schedule

LENGTH = 200  # Of an episode. A rig resets between two, so their start is timed apart from the ticks.
OBSERVATIONS, ACTIONS = spaces.Box(-10, 10, (4,), np.float32), spaces.Box(-1, 1, (1,), np.float32)
TARGET = 2
PROCESSES = multiprocessing.get_context("spawn")


def pin(cores):
    """Every thread of this process, and so those that it starts later."""
    for thread in os.listdir("/proc/self/task") if cores else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def observe(tick):
    return np.full(4, tick / LENGTH, np.float32)


def rig_class():
    from safe_external_env import SafeExternalEnv  # Not at the top: the rig's own process first rules Ray out.

    class Rig(SafeExternalEnv):
        def __init__(self, config):
            pin(config["cores"])
            super().__init__(ACTIONS, OBSERVATIONS, max_concurrent=1, realtime=True)
            self.schedule, self.count, self.starts = Schedule(config["hertz"]), config["episodes"], []
            self.result = None  # The schedule and the starts, once there have been so many episodes.

        def run(self):
            while True:
                if len(self.starts) == self.count:
                    self.result = copy.deepcopy((self.schedule, self.starts))
                began = time.perf_counter()
                with self.episode() as episode:
                    self.starts.append(time.perf_counter() - began)
                    for tick in self.schedule.ticks(LENGTH):
                        action = episode.get_action(observe(tick))
                        self.schedule.acted()
                        episode.log_returns(-abs(action[0]))
                    episode.end(observe(LENGTH), truncated=True)

    return Rig


def bare_loop(rig, results):
    pin(rig["cores"])
    schedule = Schedule(rig["hertz"])
    for _ in range(max(1, rig["episodes"] // 2)):
        for tick in schedule.ticks(LENGTH):
            observe(tick)
            schedule.acted()
    results.send(schedule)


def keep_busy():
    while True:
        pass


@contextlib.contextmanager
def in_a_process(function, *args):
    process = PROCESSES.Process(target=function, args=args, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def floor(rig):
    results, sender = PROCESSES.Pipe(duplex=False)
    with in_a_process(keep_busy), in_a_process(bare_loop, rig, sender):
        sender.close()
        return results.recv()


def connected_rig(rig, port, results):
    sys.modules.update(ray=None, torch=None)  # As on a rig's own computer.
    from safe_external_env import connect

    env = rig_class()(rig)
    connect(env, f"ws://127.0.0.1:{port}", inference_mode="local", link_timeout=30, episodes=rig["episodes"])
    results.send((env.schedule, env.starts))


def ppo(env, runners, options, **environment):
    from ray.rllib.algorithms.ppo import PPOConfig

    from safe_external_env import ExternalEnvRunner

    config = PPOConfig().environment(env, **environment).training(num_epochs=options.epochs)
    return config.env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=runners)


def update(algorithm):
    health = algorithm.train()["env_runners"]["external_env"]
    assert health["actions_from_snapshot"] > 9 * health["actions_from_connectors"], health


def with_connect(rig, options):
    """The set-up that the docs recommend: the driver and the policy in a process of their own."""
    from safe_external_env import DriverStoppedError, EnvClosedError, PolicyServer

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    class Server(PolicyServer):
        def __init__(self, config):
            super().__init__(ACTIONS, OBSERVATIONS, port=port, realtime=True)

    def close_when_the_rig_is_done():
        try:
            measured.extend(results.recv())  # Before the rig's process is killed, which would cut a long message short.
        finally:
            algorithm.env_runner.env.close()

    algorithm, updates, measured = ppo(Server, 0, options).build_algo(), 0, []
    results, sender = PROCESSES.Pipe(duplex=False)
    try:
        with in_a_process(connected_rig, rig, port, sender), contextlib.suppress(DriverStoppedError, EnvClosedError):
            sender.close()
            threading.Thread(target=close_when_the_rig_is_done, daemon=True).start()
            while True:
                update(algorithm)
                updates += 1
    finally:
        algorithm.stop()
    return (*measured, updates)


def in_a_runner(rig, options):
    """The driver shares its process with the runner, which builds the batches."""
    algorithm, updates, result = ppo(rig_class(), 1, options, env_config=rig).build_algo(), 0, None
    try:
        while result is None:
            update(algorithm)
            updates += 1
            runners = algorithm.env_runner_group
            [result] = runners.foreach_env_runner(lambda runner: runner.env.result, local_env_runner=False)
    finally:
        algorithm.stop()
    return (*result, updates)


SET_UPS = {"connect": with_connect, "runner": in_a_runner}


def compare(name, rig, options, before):
    """Returns the floor that it measured afterwards."""
    schedule, starts, updates = SET_UPS[name](rig, options)
    after = floor(rig)
    bare = (before.late_share + after.late_share) / 2
    ratio = f"{schedule.late_share / bare:.2f}" if bare else "undefined"
    verdict = "met" if schedule.late_share <= TARGET * bare else "MISSED"
    print(f"{name}: {schedule}; {updates} updates; a start takes {1e3 * np.median(starts):.2f} ms at p50")
    print(f"floor: {after}")
    print(f"{name}: late ticks to those of the floors around it: ratio {ratio}, target {TARGET}: {verdict}", flush=True)
    return after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hertz", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=30, help="for each set-up; each floor takes half as long")
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS))
    parser.add_argument("--epochs", type=int, default=30, help="PPO's default; fewer make an update shorter")
    parser.add_argument("--no-pinning", action="store_true", help="let the system place the processes")
    options = parser.parse_args()

    *others, last = sorted(os.sched_getaffinity(0))
    cores = None if options.no_pinning or not others else [last]
    pin(cores and others)  # The learner and Ray's own processes inherit them.
    import ray
    import torch

    torch.set_num_threads(1)
    os.environ.setdefault("RAY_worker_niceness", "0")
    ray.init(num_cpus=2, include_dashboard=False)
    rig = {"hertz": options.hertz, "cores": cores, "episodes": max(1, round(options.seconds * options.hertz / LENGTH))}
    bare = floor(rig)
    print(f"At {options.hertz} Hz, a tick is late if its action comes when the next is due.\nfloor: {bare}", flush=True)
    for name in options.set_ups:
        bare = compare(name, rig, options, bare)


if __name__ == "__main__":
    main()

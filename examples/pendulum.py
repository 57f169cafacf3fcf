"""PPO balances a simulated inverted pendulum whose physics run on the wall clock, like hardware.

    python examples/pendulum.py [--faults]                     Trains, and saves the policy when it balances.
    python examples/pendulum.py --play pendulum.onnx           Runs the saved policy.
    python examples/pendulum.py --serve                        Trains on a rig in another process, which is started by
    python examples/pendulum.py --connect ws://127.0.0.1:9900

The class ``Pendulum`` is the same in all three places. --play and --connect need neither Ray nor PyTorch:
`pip install "./skinny[onnx]" loop-rate-limiters` is enough for them.
The rig and its training are in pendulum_rig.py, which is the file to copy. This one adds options, progress and a plot.
"""

import argparse
import logging
import math
import os
import time
from collections import deque

import numpy as np
from pendulum_rig import ACTIONS, CONTROL_HZ, EPISODE_SECONDS, OBSERVATIONS, Pendulum, ppo_config
from pendulum_simulation import FaultyDevice

from safe_external_env import PolicyServer, connect, load_policy, play

TOKEN = os.environ.get("SAFE_EXTERNAL_ENV_TOKEN") or os.environ.get("POLICY_TOKEN")
BALANCED = 4.8  # Training stops when the last five episodes stayed up for this many seconds on average.


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--play", metavar="FILE", help="run a saved policy, with no trainer")
    place.add_argument("--serve", action="store_true", help="be the trainer for a rig that connects")
    place.add_argument("--connect", metavar="ADDRESS", help="be the rig for a trainer that serves")
    parser.add_argument("--faults", action="store_true", help="inject sensor errors and a frozen driver")
    parser.add_argument("--seconds", type=float, default=180, help="the most time to train for")
    parser.add_argument("--plot", default="pendulum.png", help="where to write the learning curve")
    parser.add_argument("--policy", default="pendulum.onnx", help="where to save the policy")
    parser.add_argument("--episodes", type=int, default=5, help="how many to play")
    parser.add_argument("--host", default="127.0.0.1", help="any other needs SAFE_EXTERNAL_ENV_TOKEN at both ends")
    parser.add_argument("--port", type=int, default=9900, help="where to serve")
    return parser.parse_args()


class WatchedPendulum(Pendulum):
    """Keeps the lengths of its last episodes, and can say when the motor goes on and off."""

    def __init__(self, config):
        super().__init__(config)
        if config["faults"]:
            self.device_class = FaultyDevice
        self.verbose = config.get("verbose", False)
        self.durations = deque(maxlen=config.get("episodes", 5))

    def balance(self, episode):
        self.say("Motor: on")
        super().balance(episode)

    def on_episode_closed(self, report):
        super().on_episode_closed(report)
        if report.outcome == "ended":  # One that a fault cut short says nothing about the policy.
            self.durations.append(report.duration)
        motor = "ON" if self.device.armed else "off"
        self.say(f"Motor: {motor}, episode {report.outcome} after {report.duration:.1f} s")

    def say(self, line):
        if self.verbose:
            print(line, flush=True)


class PendulumServer(PolicyServer):
    """Stands in for the pendulum, in a trainer that it connects to."""

    def __init__(self, config):
        address = {"host": config["host"], "port": config["port"], "token": TOKEN}
        super().__init__(ACTIONS, OBSERVATIONS, realtime=True, **address)
        self.durations = deque(maxlen=5)
        self.device = None

    def on_episode_closed(self, report):
        if report.outcome == "ended":
            self.durations.append(report.duration)


def build(options):
    config = ppo_config(PendulumServer if options.serve else WatchedPendulum)
    env_config = {"faults": options.faults, "host": options.host, "port": options.port}
    return config.environment(env_config=env_config).build_algo()


def train(algorithm, seconds, history):
    from tqdm import tqdm

    began = time.monotonic()
    with tqdm(total=round(seconds), bar_format="{l_bar}{bar}| {n}/{total} s{postfix}") as progress:
        while time.monotonic() - began < seconds:
            health = algorithm.train()["env_runners"]["external_env"]
            [upright] = on_the_runner(algorithm, lambda runner: sum(runner.env.durations.copy()) / 5)
            latency = {name: health.get(f"action_latency_{name}_ms", math.nan) for name in ("p50", "p99", "max")}
            history.append({"time": time.monotonic() - began, "upright": upright, **latency})
            timing = f", p99 latency {latency['p99']:.1f} ms" if timed(history) else ""
            progress.set_postfix_str(f"upright for {upright:.1f} s{timing}")
            progress.update(min(round(history[-1]["time"]), progress.total) - progress.n)
            if balanced(history):
                return


def balanced(history):
    return history[-1]["upright"] >= BALANCED


def timed(history):
    """A rig that connects computes its own actions, so the trainer cannot time them."""
    return not math.isnan(history[-1]["p99"])


def on_the_runner(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def shut_down(runner):
    runner.env.close()
    return runner.env.episode_stats(), runner.env.device and runner.env.device.armed


def summarise(stats, armed, history=()):
    if armed is not None:
        print(f"Motor: {'ON' if armed else 'off'}")
    print(
        f"Episodes: {stats.started} started, {stats.ended} ended, {stats.aborted} aborted, "
        f"{stats.reaped} reaped, {stats.open} open"
    )
    if history:
        last = history[-1]
        verdict = "Balanced" if balanced(history) else "Not yet balanced"
        print(f"{verdict} after {last['time']:.0f} s: upright for {last['upright']:.1f} of {EPISODE_SECONDS:g} s")
    if history and timed(history):
        p50, p99 = (np.nanmedian([row[name] for row in history]) for name in ("p50", "p99"))
        worst = np.nanmax([row["max"] for row in history])
        print(f"Action latency: p50 {p50:.1f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms")


def plot(history, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6 if timed(history) else 3.5), layout="constrained")
    learning, *others = figure.subplots(1 + timed(history), sharex=True, squeeze=False).flat
    times = [row["time"] for row in history]
    learning.plot(times, [row["upright"] for row in history], marker=".")
    learning.set(title="PPO balances the pendulum", ylabel="time upright, last five episodes (s)")
    learning.set_ylim(0, 1.05 * EPISODE_SECONDS)
    for latency in others:
        for name, label in (("max", "worst"), ("p99", "p99"), ("p50", "p50")):
            latency.plot(times, [row[name] for row in history], label=label)
        latency.axhline(1000 / CONTROL_HZ, color="gray", linestyle="--", label="one tick")
        latency.set(ylabel="action latency (ms)", ylim=(0, None))
        latency.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    figure.axes[-1].set_xlabel("training time (s)")
    figure.savefig(path, dpi=120)
    print(f"Learning curve: {path}")


def run_trainer(options):
    import ray
    import torch

    from safe_external_env import export_policy

    torch.set_num_threads(1)  # Leaves a core to the control loop.
    os.environ.setdefault("RAY_worker_niceness", "0")
    ray.init(include_dashboard=False, logging_level=logging.ERROR)
    algorithm, history = build(options), []
    if options.serve:
        print(f"Waiting for the rig: pendulum.py --connect ws://{options.host}:{options.port}", flush=True)
    try:
        try:
            train(algorithm, options.seconds, history)
        except KeyboardInterrupt:
            print("Interrupted.")
        finally:
            reports = on_the_runner(algorithm, shut_down)
        for stats, armed in reports:
            summarise(stats, armed, history)
        if history:
            plot(history, options.plot)
        if history and balanced(history):
            export_policy(algorithm, options.policy)
            print(f"Policy: {options.policy}. Try it with: python examples/pendulum.py --play {options.policy}")
    finally:
        algorithm.stop()


def run_rig(options):
    env = WatchedPendulum({"faults": options.faults, "episodes": options.episodes, "verbose": True})
    try:
        if options.play:
            play(env, load_policy(options.play), episodes=options.episodes)
        else:
            print(f"Training with {options.connect}, until Ctrl-C.", flush=True)
            connect(env, options.connect, token=TOKEN)
    except KeyboardInterrupt:
        print("Interrupted.")
    summarise(env.episode_stats(), env.device and env.device.armed)
    if options.play and env.durations:
        print(
            f"The deployed policy stayed upright for {np.mean(env.durations):.1f} of {EPISODE_SECONDS:g} s on average"
        )


def main():
    options = parse_options()
    if options.play or options.connect:
        run_rig(options)
    else:
        run_trainer(options)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted.")

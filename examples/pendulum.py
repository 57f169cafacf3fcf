"""PPO balances a simulated inverted pendulum whose physics run on the wall clock, like hardware.

    python examples/pendulum.py [--faults]                     Trains, and saves the policy when it balances.
    python examples/pendulum.py --play pendulum.onnx           Runs the saved policy.
    python examples/pendulum.py --serve                        Trains on a rig in another process, which is started by
    python examples/pendulum.py --connect ws://127.0.0.1:9900

The class ``Pendulum`` is the same in all three places. --play and --connect need neither Ray nor PyTorch:
`pip install "./skinny[onnx]" loop-rate-limiters` is enough for them.
For a real rig, replace the class ``Rig``. The rest stays.
"""

import argparse
import functools
import logging
import math
import os
import random
import threading
import time
from collections import deque

import numpy as np
from gymnasium.spaces import Box
from loop_rate_limiters import RateLimiter

from safe_external_env import EpisodeClosedError, PolicyServer, SafeExternalEnv, connect, load_policy, play

ACTIONS = Box(-1, 1, (1,), np.float32)  # The motor command.
OBSERVATIONS = Box(-20, 20, (3,), np.float32)  # Angle, target angle, angular velocity.
CONTROL_HZ = 100
FALLEN = 0.2  # rad
UNITS = np.array([0.1, 0.1, 0.3])  # rad, rad, rad/s. On inputs near 1, PPO learns faster and more surely.
EPISODE_SECONDS = 5.0
IDLE_TIMEOUT = 0.3  # A driver that is silent for this long is taken for frozen, and the motor is stopped.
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
    parser.add_argument("--host", default="127.0.0.1", help="to serve on another, set POLICY_TOKEN at both ends")
    parser.add_argument("--port", type=int, default=9900, help="where to serve")
    return parser.parse_args()


class SensorError(OSError):
    pass


class Rig:
    """REPLACE THIS with your hardware. It moves whether or not anyone is controlling it."""

    def __init__(self):
        self.lock = threading.Lock()
        self.angle = self.velocity = self.command = 0.0
        self.armed = False
        self.unplugged = threading.Event()
        self.physics = threading.Thread(target=self.simulate, name="physics", daemon=True)
        self.physics.start()

    def home(self):
        """Stand the pendulum up, and arm the motor."""
        with self.lock:
            self.angle, self.velocity, self.armed = random.uniform(-0.03, 0.03), 0.0, True

    def read(self):
        with self.lock:
            return self.angle, self.velocity

    def drive(self, command):
        with self.lock:
            # A driver that thaws after it was reaped may still hold an action. A disarmed motor ignores it.
            self.command = command if self.armed else 0.0

    def motor_off(self):
        with self.lock:
            self.command, self.armed = 0.0, False

    def unplug(self):
        self.unplugged.set()
        self.physics.join()

    def simulate(self):
        before = time.monotonic()
        while not self.unplugged.wait(0.002):
            now = time.monotonic()
            dt, before = min(now - before, 0.02), now
            with self.lock:
                self.velocity += (12 * math.sin(self.angle) + 6 * self.command - 0.3 * self.velocity) * dt
                self.angle += self.velocity * dt
                if abs(self.angle) > 0.5:  # The end stop.
                    self.angle, self.velocity = math.copysign(0.5, self.angle), 0.0


class Pendulum(SafeExternalEnv):
    def __init__(self, config):
        super().__init__(ACTIONS, OBSERVATIONS, max_concurrent=1, idle_timeout=IDLE_TIMEOUT, realtime=True)
        self.faults, self.readings = config.get("faults", False), 0
        self.say = config.get("say", lambda line: None)
        self.durations = deque(maxlen=config.get("episodes", 5))
        self.rig = None

    def run(self):
        self.rig = Rig()  # Not in __init__: RLlib may build copies of an env that it never runs.
        while True:
            try:
                with self.episode() as episode:
                    self.balance(episode)
            except (SensorError, EpisodeClosedError):
                pass  # The episode is aborted or reaped, or the link broke, and the motor is off. Start over.

    def balance(self, episode):
        self.say("Motor: on")
        self.rig.home()
        target = random.uniform(-0.05, 0.05)
        tick, time_limit = RateLimiter(CONTROL_HZ, warn=False), time.monotonic() + EPISODE_SECONDS
        observation, fell = self.observe(target), False
        while not fell and time.monotonic() < time_limit:
            self.rig.drive(float(episode.get_action(observation)[0]))
            tick.sleep()
            observation = self.observe(target)
            angle = observation[0] * UNITS[0]
            fell = abs(angle) > FALLEN
            episode.log_returns(1 - abs(angle - target) / (2 * FALLEN))
        episode.end(observation, truncated=not fell)

    def observe(self, target):
        if self.faults:
            self.misbehave()
        angle, velocity = self.rig.read()
        return np.array([angle, target, velocity]) / UNITS

    def misbehave(self):
        self.readings += 1
        if self.readings % 2000 == 100:
            raise SensorError("the encoder did not answer")
        if self.readings % 2000 == 200:
            time.sleep(2 * IDLE_TIMEOUT)

    def on_episode_closed(self, report):
        self.rig.motor_off()
        if report.outcome == "ended":  # One that a fault cut short says nothing about the policy.
            self.durations.append(report.duration)
        self.say(f"Motor: {'ON' if self.rig.armed else 'off'}, episode {report.outcome} after {report.duration:.1f} s")

    def close(self):
        if self.rig:
            self.rig.unplug()


class PendulumServer(PolicyServer):
    """Stands in for the pendulum, in a trainer that it connects to."""

    def __init__(self, config):
        address = {"host": config["host"], "port": config["port"], "token": os.environ.get("POLICY_TOKEN")}
        super().__init__(ACTIONS, OBSERVATIONS, realtime=True, **address)
        self.durations = deque(maxlen=5)
        self.rig = None

    def on_episode_closed(self, report):
        if report.outcome == "ended":
            self.durations.append(report.duration)


def build(options):
    from ray.rllib.algorithms.ppo import PPOConfig

    from safe_external_env import ExternalEnvRunner

    env_config = {"faults": options.faults, "host": options.host, "port": options.port}
    return (
        PPOConfig()
        .environment(PendulumServer if options.serve else Pendulum, env_config=env_config)
        # The control loop gets a process of its own. Short fragments let Ctrl-C through within a second.
        .env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=1, rollout_fragment_length=100)
        .training(train_batch_size_per_learner=600, minibatch_size=100, num_epochs=10, lr=3e-3)
        .training(gamma=0.97, lambda_=0.9, vf_loss_coeff=0.05, vf_clip_param=1000)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "free_log_std": True})
        .build_algo()
    )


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
    return runner.env.episode_stats(), runner.env.rig and runner.env.rig.armed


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
    env = Pendulum(
        {"faults": options.faults, "episodes": options.episodes, "say": functools.partial(print, flush=True)}
    )
    try:
        if options.play:
            play(env, load_policy(options.play), episodes=options.episodes)
        else:
            print(f"Training with {options.connect}, until Ctrl-C.", flush=True)
            connect(env, options.connect, token=os.environ.get("POLICY_TOKEN"))
    except KeyboardInterrupt:
        print("Interrupted.")
    summarise(env.episode_stats(), env.rig and env.rig.armed)
    if options.play and env.durations:
        print(
            f"The deployed policy stayed upright for {np.mean(env.durations):.1f} of {EPISODE_SECONDS:g} s on average"
        )


def main():
    options = parse_options()
    run_rig(options) if options.play or options.connect else run_trainer(options)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted.")

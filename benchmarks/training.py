"""What ``train`` costs, and what survives SIGKILL.

python -m benchmarks.training resumes     SAC's steps to its goal: unbroken, and killed five times
python -m benchmarks.training kills       SIGKILLs at random moments, most of them during a save
python -m benchmarks.training buffer      Time and memory of a save with a full buffer, and what a realtime rig notices

Each trainer is a fork of this process, which has imported Ray and PyTorch. In the first two, the driver runs in the
trainer's process and waits for each update, so that no result depends on how busy the machine is.
"""

import argparse
import collections
import contextlib
import hashlib
import logging
import multiprocessing
import os
import random
import shutil
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import ray
import torch
import tree
from gymnasium.spaces import Box
from ray.rllib.algorithms.sac import SAC, SACConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

from safe_external_env import EpisodeClosedError, SafeExternalEnv, connect, export_policy, load_policy, train
from safe_external_env.rllib.training import configs
from safe_external_env.rllib.training.run import Plan, run
from safe_external_env.saves.folder import Folder

FORKS = multiprocessing.get_context("fork")
ACTIONS, OBSERVATIONS = Box(-1, 1, (2,), np.float32), Box(-1.5, 1.5, (2,), np.float32)
LENGTH = 20
GOAL, GOAL_EPISODES = -7, 5  # The mean return of so many. Random actions get about -22.
MOST_STEPS = 2000
TICK = 0.01
ALWAYS = 1e-9  # For save_every: after each iteration.


class Reach(SafeExternalEnv):
    """A point starts on a circle, and is to be steered to its centre. ``on_step`` gets each step's reward."""

    def __init__(self, config):
        super().__init__(ACTIONS, OBSERVATIONS, realtime=config.get("realtime", False))
        self.on_step = config.get("on_step", lambda reward: None)
        self.random = np.random.default_rng(config.get("seed"))

    def run(self):
        while True:
            with contextlib.suppress(EpisodeClosedError), self.episode() as episode:
                angle = self.random.uniform(0, 2 * np.pi)
                position = np.array([np.cos(angle), np.sin(angle)])
                for _ in range(LENGTH):
                    position = np.clip(position + 0.5 * episode.get_action(position), -1.5, 1.5)
                    episode.log_returns(reward := -float(np.linalg.norm(position)))
                    self.on_step(reward)
                episode.end(position, truncated=True)


def sac(seed=None, algorithm=SAC, **env_config):
    config = (
        SACConfig()
        .environment(Reach, env_config={"seed": seed, **env_config})
        .training(actor_lr=1e-3, critic_lr=3e-3, alpha_lr=3e-3, initial_alpha=0.1, gamma=0.5, tau=0.05)
        .training(train_batch_size_per_learner=32, num_steps_sampled_before_learning_starts=100)
        .training(replay_buffer_config={"capacity": 10_000})
        .env_runners(rollout_fragment_length=2)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=LENGTH)
        .rl_module(model_config={"fcnet_hiddens": [32, 32]})
        .debugging(seed=seed)
    )
    config.algo_class = algorithm
    return config


def train_here(config, path, **plan):
    folder = Folder(path)
    with folder.held_for_training():
        run(configs.with_drivers(config, 0), config, folder, Plan(**plan))


def fork(function, *arguments):
    def quietly():
        logging.disable(logging.WARNING)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            function(*arguments)

    process = FORKS.Process(target=quietly)
    process.start()
    return process


@contextlib.contextmanager
def shared_ray(scratch):
    """Spares each trainer the start of a Ray, and the seconds of its first export.

    A fork starts that Ray, since a process that is connected to one cannot be forked.
    """
    (reading, writing), finished = FORKS.Pipe(duplex=False), FORKS.Event()

    def start():
        address = ray.init(num_cpus=1, include_dashboard=False, object_store_memory=200_000_000)["gcs_address"]
        sac().build_algo().save_to_path(scratch / "checkpoint")
        writing.send(address)
        finished.wait()
        ray.shutdown()

    head = fork(start)
    writing.close()
    try:
        os.environ["RAY_ADDRESS"] = reading.recv()
        export_policy(scratch / "checkpoint", scratch / "policy.onnx")
        yield
    finally:
        finished.set()
        head.join()


def steps_to_goal(folder, seed, kills=()):
    """The run's own count, which leaves out the steps between a save and a kill. Returns it, and the rig's count."""
    returns = []  # Of each episode that the run has kept.
    rig_steps = 0
    for start, kill_at in enumerate([*kills, None]):
        saves = Folder(folder).read().saves if start else []
        del returns[(saves[-1].steps if saves else 0) // LENGTH :]
        reading, writing = FORKS.Pipe(duplex=False)
        process = fork(_learn, folder, seed + 1000 * start, writing, ALWAYS if kills else None)
        writing.close()
        reached = False
        while not reached and len(returns) * LENGTH < (kill_at or MOST_STEPS):
            returns.append(reading.recv())
            rig_steps += LENGTH
            if kill_at is None and len(returns) >= GOAL_EPISODES:  # A run that is early is still killed five times.
                reached = statistics.mean(returns[-GOAL_EPISODES:]) >= GOAL
        process.kill()
        process.join()
        if reached:
            return len(returns) * LENGTH, rig_steps
    raise RuntimeError(f"Seed {seed} has not reached its goal in {MOST_STEPS} steps.")


def _learn(folder, seed, pipe, save_every):
    rewards = []

    def on_step(reward):
        rewards.append(reward)
        if len(rewards) % LENGTH == 0:
            pipe.send(sum(rewards[-LENGTH:]))

    config = sac(seed, on_step=Unsaved(on_step)).reporting(min_sample_timesteps_per_iteration=3 * LENGTH)
    train_here(config, folder, save_every=save_every)


class Unsaved:
    """A function in a config that copies of it share, and that a checkpoint leaves out."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return int, ()


def resumes(scratch, options):
    ratios = []
    for seed in options.seeds:
        unbroken, _ = steps_to_goal(scratch / f"unbroken{seed}", seed)
        draw = random.Random(seed)
        kills = [round(unbroken * (sixth + draw.random()) / 6.5) for sixth in range(1, 6)]
        steps, rig_steps = steps_to_goal(scratch / f"killed{seed}", seed, kills)
        ratios.append(steps / unbroken)
        print(f"seed {seed}: {unbroken} steps unbroken, {steps} killed ({rig_steps} with those lost)", flush=True)
    print(f"Killed five times, a run needs a median of {statistics.median(ratios):.2f} times the steps. Target: 1.2.")


def kills(scratch, options):
    folder, policies, phases = Folder(scratch / "run"), {}, collections.Counter()
    start_seconds = round_seconds = 0.0  # How long a start takes; and an iteration with its save.
    for kill in range(options.kills + 1):  # The last trainer shows that the last kill did no harm.
        saves = folder.read().saves if folder.has_index() else []
        reading, writing = FORKS.Pipe(duplex=False)
        process, forked = fork(_save_all_the_time, folder.path, writing), time.monotonic()
        writing.close()
        reports = []
        if kill % 5 == 4 and kill < options.kills:
            time.sleep(random.uniform(0, start_seconds))
        else:
            reports.append(reading.recv())  # Raises if it could not resume.
            start_seconds = time.monotonic() - forked
            expected = saves[-1].steps if saves else 0
            assert reports[0][2:] == (expected, expected), f"resumed with {reports[0][2:]} steps, not {expected}"
            if kill % 10 == 0:  # Timed again and again, so that kills fall all over a save on a busy machine too.
                reports += [reading.recv(), reading.recv()]
                round_seconds = time.monotonic() - forked - start_seconds
            time.sleep(random.uniform(0, 1.2 * round_seconds))
        assert process.is_alive(), "the trainer has failed"
        process.kill()
        process.join()
        with contextlib.suppress(EOFError):
            while True:
                reports.append(reading.recv())
        for version, weights, *_ in reports:
            assert policies.setdefault(version, weights) == weights, f"version {version} means two policies"
        for file in folder.path.glob("*.onnx"):
            load_policy(file)
        if kill < options.kills:
            phases["with half a save on the disk"] += (folder.path / "saves" / ".partial").exists()
            phases["starting" if not reports else "saving" if len(reports[-1]) == 2 else "training"] += 1
    index = folder.read()
    print(f"{options.kills} kills: {dict(phases)}. {len(index.saves)} saves, and {len(policies)} versions seen.")
    print("Each next trainer resumed from the newest save, each policy file loaded, and no version meant two policies.")


def _save_all_the_time(folder, pipe):
    def identify(algorithm):
        weights = tree.flatten(algorithm.env_runner.module.get_state())
        return algorithm.env_runner._weights_seq_no, hashlib.sha256(b"".join(map(np.ndarray.tobytes, weights))).digest()

    send = Unsaved(pipe.send)

    class Reporting(SAC):
        def train(self):
            steps = self.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0)
            send((*identify(self), steps, self.local_replay_buffer.get_added_timesteps()))
            result = super().train()
            send(identify(self))
            return result

    config = sac(None, Reporting).training(num_steps_sampled_before_learning_starts=0)
    train_here(config.env_runners(rollout_fragment_length=LENGTH), folder, save_every=ALWAYS, keep=2)


def buffer(scratch, options):
    for size in options.sizes:
        full = full_buffer(size)
        for place in options.places:
            print(f"{size:,} steps, {place}: {_measure_a_save(scratch, full, place)}", flush=True)


def _measure_a_save(scratch, full, place):
    folder, ticks = scratch / "full", scratch / "ticks"
    reading, writing = FORKS.Pipe(duplex=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        listen = f"127.0.0.1:{probe.getsockname()[1]}" if place == "listen" else None
    processes = [fork(_save_once, folder, full, listen, ticks, writing)]
    writing.close()
    if listen:
        processes.append(fork(lambda: connect(Reach({"on_step": Ticker(ticks)}), f"ws://{listen}")))
    try:
        started, began = reading.recv(), reading.recv()
        memory = psutil.Process(processes[0].pid).memory_info
        before = peak = memory().rss
        while not reading.poll(0.01):
            peak = max(peak, memory().rss)
        ended, cpu, longest_hold, aborted, dropped = reading.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()
    times = np.array(ticks.read_text().split(), float)
    gaps, at = 1e3 * np.diff(times), times[1:]
    saving, training = gaps[(at > began) & (at - gaps / 1e3 < ended)], gaps[(at > started) & (at <= began)]
    written = sum(file.stat().st_size for file in (folder / "saves" / "0001").rglob("*"))
    shutil.rmtree(folder)
    ticks.unlink()
    return (
        f"the save took {ended - began:.1f} s ({cpu:.1f} s of CPU) and {written / 1e6:.0f} MB of disk. "
        f"Memory {before / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB.\n"
        f"  It kept the trainer's other threads waiting for at most {1e3 * longest_hold:.0f} ms of CPU. "
        f"{aborted:.0f} episodes aborted, {dropped:.0f} steps dropped or lost.\n"
        f"  The rig's {1e3 * TICK:.0f} ms tick, p99 and worst: {np.percentile(saving, 99):.1f} and {saving.max():.1f} "
        f"ms while saving, {np.percentile(training, 99):.1f} and {training.max():.1f} ms while training."
    )


class Ticker:
    """Notes the time of each step, and waits for the next tick."""

    def __init__(self, path):
        self.path = path

    def __call__(self, reward):
        with open(self.path, "a") as file:
            print(time.monotonic(), file=file)
        time.sleep(TICK)


class HoldMeter:
    """The most CPU time that the main thread spends while another thread waits for the interpreter's lock."""

    def __init__(self):
        self.longest = 0.0
        self._clock = time.pthread_getcpuclockid(threading.main_thread().ident)
        threading.Thread(target=self._measure, daemon=True).start()

    def _measure(self):
        while True:
            before = time.clock_gettime(self._clock)
            time.sleep(0.005)
            self.longest = max(self.longest, time.clock_gettime(self._clock) - before)


def _save_once(folder, full, listen, ticks, pipe):
    send, get_full = Unsaved(pipe.send), Unsaved(lambda: full)

    class Filled(SAC):
        meter = None

        def train(self):
            if self.meter:
                save = (time.monotonic(), time.thread_time() - self.cpu_before, self.meter.longest)
                health = super().train()["env_runners"]["external_env"]
                send((*save, health["episodes_aborted"], health["steps_dropped"] + health["steps_lost"]))
                threading.Event().wait()
            self.local_replay_buffer = get_full()
            super().train()
            send(time.monotonic())
            for _ in range(4):  # Ticks to compare with.
                super().train()
            return super().train()

        def save_to_path(self, path):
            send(time.monotonic())
            self.meter, self.cpu_before = HoldMeter(), time.thread_time()
            return super().save_to_path(path)

    config = sac(None, Filled, realtime=True, on_step=Ticker(ticks)).reporting(min_time_s_per_iteration=1)
    train(config, folder, listen=listen, save_every=ALWAYS)


def full_buffer(size, length=200):
    """Of the kind that SAC and DQN have by default."""
    replay_buffer = PrioritizedEpisodeReplayBuffer(capacity=size + 10_000)
    draw = np.random.default_rng(0)
    for _ in range(size // length):
        episode = SingleAgentEpisode(
            observations=list(draw.uniform(-1, 1, (length + 1, 2)).astype(np.float32)),
            actions=list(draw.uniform(-1, 1, (length, 2)).astype(np.float32)),
            rewards=list(-draw.random(length)),
            extra_model_outputs={
                "action_dist_inputs": list(np.zeros((length, 4), np.float32)),
                "action_logp": list(np.zeros(length, np.float32)),
                "weights_seq_no": [0] * length,
            },
            observation_space=OBSERVATIONS,
            action_space=ACTIONS,
            truncated=True,
            len_lookback_buffer=0,
        )
        replay_buffer.add(episode.to_numpy())
    return replay_buffer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", choices=["resumes", "kills", "buffer"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--places", nargs="+", choices=["one-machine", "listen"], default=["one-machine", "listen"])
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # Its threads would not survive a fork.
    with tempfile.TemporaryDirectory() as scratch, shared_ray(Path(scratch)):
        for name in options.what:
            {"resumes": resumes, "kills": kills, "buffer": buffer}[name](Path(scratch), options)


if __name__ == "__main__":
    main()

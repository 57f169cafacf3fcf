"""What recording costs, each time beside the same run with no recorder, and what it keeps."""

import argparse
import contextlib
import functools
import io
import logging
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from testkit.schedule import Schedule

from .side_by_side import race, report

LENGTH = 200  # Of an episode.
SMALL, CAMERA = spaces.Box(-10, 10, (4,), np.float32), spaces.Box(0, 255, (480, 640, 3), np.uint8)
THUMBNAIL = spaces.Box(0, 255, (84, 84, 3), np.uint8)
ACTIONS = spaces.Box(-1, 1, (1,), np.float32)
READINGS = np.random.default_rng(0).normal(size=(9973, 4)).astype(np.float32)  # All digits, as a sensor's have.
ZSTD_FRAME = b"\x28\xb5\x2f\xfd"  # How the data of each chunk begins.
COMMAND = "import sys; sys.modules['ray'] = None; from safe_external_env.cli import main; sys.exit(main())"


def verdict(met):
    return "met" if met else "MISSED"


def rig(record, *, observations=SMALL, readings=READINGS, schedule=None, length=LENGTH, after_episode=lambda: None):
    from safe_external_env import SafeExternalEnv  # Not at the top: main() may first rule Ray out.

    class Rig(SafeExternalEnv):
        def run(self):
            count = 0
            while True:
                with self.episode() as episode:
                    for _ in schedule.ticks(length) if schedule else range(length):
                        count += 1
                        action = episode.get_action(readings[count % len(readings)])
                        if schedule:
                            schedule.acted()
                        episode.log_returns(-abs(float(action[0])))
                    episode.end(readings[0], truncated=True)
                after_episode()

    return Rig(ACTIONS, observations, record=record)


def run(record, episodes, **options):
    """Under ``play``. It returns once all is written."""
    from safe_external_env import play

    return play(rig(record, **options), lambda seen: np.tanh(seen.flat[:1], dtype=np.float32), episodes=episodes)


def steps_in(folder):
    from safe_external_env import load_recording

    return sum(map(len, load_recording(folder)))


def step(folder, options):
    """A small step, flat out, under play."""

    def work(record):
        assert run(record, 25).unrecorded_steps == 0
        return 25 * LENGTH

    contenders = {"play": functools.partial(work, None), "play, recorded": functools.partial(work, folder)}
    report(race(contenders, options.rounds, options.clock), "play, recorded", "play", 1.5)


def runner(folder, options):
    """The same on ExternalEnvRunner with a snapshot, which is the cheapest step that there is."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune import register_env

    from safe_external_env import ExternalEnvRunner

    def work(sampler):
        steps = sum(len(episode) for _ in range(10) for episode in sampler.sample(num_timesteps=1000))
        assert "no_snapshot" not in sampler.get_metrics()["external_env"]
        return steps

    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, record in (("runner", None), ("runner-recorded", folder)):
            register_env(name, lambda _, record=record: rig(record))
            sampler = ExternalEnvRunner(config=PPOConfig().environment(name))
            stack.callback(sampler.stop)
            contenders[name] = functools.partial(work, sampler)
        report(race(contenders, options.rounds, options.clock), "runner-recorded", "runner", 1.5)


def late(folder, options):
    """Late ticks at 1 kHz on a fixed schedule. The two take turns, three seconds at a time."""
    bare, recorded = Schedule(1000), Schedule(1000)
    for _ in range(options.rounds):
        run(None, 15, schedule=bare)
        assert run(folder, 15, schedule=recorded).unrecorded_steps == 0
    print(f"1 kHz: {bare}\n1 kHz, recorded: {recorded}")
    print(f"Target of at most twice the share: {verdict(recorded.late_share <= 2 * bare.late_share)}")


def camera(folder, options):
    """640x480x3 at 30 Hz, for ten seconds. The frames are noise, which is the slowest to compress."""
    frames = np.random.default_rng(0).integers(0, 256, (7, *CAMERA.shape), np.uint8)
    bare, recorded = Schedule(30), Schedule(30)
    run(None, 10, observations=CAMERA, readings=frames, schedule=bare, length=30)
    stats = run(folder, 10, observations=CAMERA, readings=frames, schedule=recorded, length=30)
    read, megabytes = steps_in(folder), sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"30 Hz: {bare}\n30 Hz, recorded: {recorded}")
    print(f"{read} frames read back, {stats.unrecorded_steps} unrecorded, {megabytes:.0f} MB: ", end="")
    print(verdict(stats.unrecorded_steps == 0 and read >= 0.99 * 300))


def write_and_watch(folder, steps):
    sys.modules["ray"] = None
    process, sizes = psutil.Process(), []
    stats = run(folder, steps // LENGTH, after_episode=lambda: sizes.append(process.memory_info().rss))
    assert stats.unrecorded_steps == 0
    return sizes


def read_and_watch(folder, steps):
    sys.modules["ray"] = None
    from safe_external_env import load_recording

    process = psutil.Process()
    sizes = [process.memory_info().rss for episode in load_recording(folder) if len(episode) == LENGTH]
    assert len(sizes) == steps // LENGTH
    return sizes


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def long(folder, options):
    """Memory over a million steps, and show --at on them beside a tenth as many."""
    from safe_external_env import load_recording

    short, whole = folder / "short", folder / "whole"
    jobs = {"writing": (write_and_watch, whole), "reading": (read_and_watch, whole)}
    for name, (function, record) in {"no recorder": (write_and_watch, None), **jobs}.items():
        steps = options.steps if record else options.steps // 5
        tenths = [max(part) / 1e6 for part in np.array_split(in_a_new_process(function, record, steps), 10)]
        print(f"{name}, {steps:,} steps, peak MB in each tenth: {' '.join(f'{size:.0f}' for size in tenths)}")
    print(f"{sum(path.stat().st_size for path in whole.iterdir()) / options.steps:.0f} bytes a step on disk")

    def show(recording, moment):
        arguments = [sys.executable, "-c", COMMAND, "show", str(recording), "--at", moment.isoformat()]
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        return 1

    def at(recording, moment):
        assert len(load_recording(recording).at(moment)) == LENGTH
        return 1

    in_a_new_process(write_and_watch, short, options.steps // 10)
    middles = {path: statistics.median_low(e.began for e in load_recording(path)) for path in (short, whole)}
    for name, find in (("show --at", show), ("Recording.at", at)):
        contenders = {f"{name}, {path.name}": functools.partial(find, path, middles[path]) for path in middles}
        report(race(contenders, 3), f"{name}, whole", f"{name}, short", 3)


def write_episodes(folder, lengths, space, readings, pause):
    """Every tenth episode, from the first on, is abandoned. Those never close, as if the process had been killed."""
    from safe_external_env import SafeExternalEnv, play

    class Rig(SafeExternalEnv):
        def run(self):
            for number, length in enumerate(lengths):
                episode = self.start_episode()
                for count in range(length):
                    self.log_action(episode, readings[(number * length + count) % len(readings)], [0.5])
                    self.log_returns(episode, 1.0)
                    if pause:
                        time.sleep(pause)
                if number % 10:
                    self.end_episode(episode, readings[0])

    env = Rig(ACTIONS, space, max_concurrent=len(lengths), idle_timeout=None, record=folder)
    assert play(env, lambda seen: [0.0]).unrecorded_steps == 0
    with max(folder.iterdir()).open("r+b") as file:
        file.truncate(file.read().rindex(ZSTD_FRAME))  # In the last chunk, where the env's close aborts them.


def cost(job):
    """Its CPU seconds, and its peak megabytes in a second run, since tracing them takes time."""
    began = time.process_time()
    job()
    seconds = time.process_time() - began
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def reading_costs(folder, lengths, whole_episodes):
    from safe_external_env import cli, load_recording

    def read_all():
        assert list(map(len, load_recording(folder))) == lengths

    def show(*arguments):
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(["show", str(folder), *arguments]) == 0

    show()  # What it imports is not to be counted.
    moment = datetime.fromtimestamp(max(folder.iterdir()).stat().st_mtime, timezone.utc).isoformat()
    jobs = {"show": show, "show --at": functools.partial(show, "--at", moment)}
    return {name: cost(job) for name, job in ({"every episode": read_all, **jobs} if whole_episodes else jobs).items()}


def reading(folder, options):
    """Time and memory at a usual size and at ten times it. Memory may grow by what the reader reads ahead."""
    logging.disable(logging.WARNING)  # Each abandoned episode is logged.
    noise = np.random.default_rng(0).integers(0, 256, (7, *THUMBNAIL.shape), np.uint8)
    flat = [np.full(CAMERA.shape, shade, np.uint8) for shade in range(7)]
    kinds = {
        "200 episodes of 50 small steps": (lambda times: [50] * 200 * times, SMALL, READINGS, 0),
        "50 episodes of 10 frames, 84x84": (lambda times: [10] * 50 * times, THUMBNAIL, noise, 0.001),
        "1 episode of 45 frames, 640x480": (lambda times: [45 * times], CAMERA, flat, 1 / 30),
    }
    for kind, (lengths, *what) in kinds.items():
        print(f"{kind}, and ten times as many:")
        costs = []
        for times in (1, 10):
            with tempfile.TemporaryDirectory(dir=folder) as own:
                write_episodes(Path(own), lengths(times), *what)
                costs.append(reading_costs(Path(own), lengths(times), whole_episodes=len(lengths(times)) > 1))
        for job in costs[0]:
            (seconds, peak), (more_seconds, more_peak) = (each[job] for each in costs)
            ratio = more_seconds / seconds
            print(f"  {job}: {seconds:.3f} and {more_seconds:.3f} s of CPU, ratio {ratio:.1f}, ", end="")
            print(f"target 15: {verdict(ratio <= 15)}; peak {peak:.1f} and {more_peak:.1f} MB, ", end="")
            print(f"target 32 more: {verdict(more_peak <= peak + 32)}", flush=True)
    logging.disable(logging.NOTSET)


def kills(folder, options):
    """SIGKILL at random moments, of a driver at 100 Hz, at about 1 kHz, and flat out."""
    from testkit.recording import kill_and_read

    results = []
    for number in range(options.kills):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            results.append(kill_and_read(Path(own), random.uniform(0, 2), (0.01, 0.001, 0)[number % 3]))
    steps, ages = zip(*results)
    print(f"{len(ages)} kills, {sum(steps):,} steps read back; the oldest step that was lost was ", end="")
    print(f"{statistics.median(ages):.2f} s old at the median, {max(ages):.2f} at worst: {verdict(max(ages) < 1)}")


PARTS = {part.__name__: part for part in (step, runner, late, camera, long, reading, kills)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "late", "camera"], help=f"of {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for long")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--cpu-time", dest="clock", action="store_const", const=time.process_time)
    parser.set_defaults(clock=time.perf_counter)
    options = parser.parse_args()
    if "runner" not in options.parts:
        sys.modules["ray"] = None  # As on a rig.
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), options)


if __name__ == "__main__":
    main()

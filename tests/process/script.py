"""A user's program that ends by the route named in its arguments. Hooks write to a file."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ray

from tests.support.envs import Rig, eventually, obs
from tests.support.samplers import configure

route, sampler, runners, log = sys.argv[1:]


def note(text):
    with open(log, "a") as file:
        file.write(f"{text}\n")


class Device(Rig):
    def __init__(self, config=None):
        super().__init__()

    def run(self):
        self.start_episode("idle")
        with self.episode("busy") as episode:
            while True:
                episode.get_action(obs(0))

    def on_episode_closed(self, report):
        time.sleep(0.2)  # A motor takes a moment to ramp down.
        note(report.episode_id)

    def close(self):
        note("closed")


def started():
    env = Device()
    env.start()
    eventually(lambda: env.episode_stats().open == 2)
    return env


def wait_for_signal(number):
    os.kill(os.getpid(), number)
    time.sleep(5)


if sampler == "none":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray 2.2 sets a handler when it is imported.
    env = started() if route != "trainer thread" else None
else:
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    config = configure(sampler, Device, runners=int(runners))
    algorithm = (getattr(config, "build_algo", None) or config.build)()
    algorithm.train()
    group = getattr(algorithm, "env_runner_group", None) or algorithm.workers
    on_runners = getattr(group, "foreach_env_runner", None) or group.foreach_worker

if route == "stop":
    algorithm.stop()
    note("stopped")
elif route == "exception":
    raise RuntimeError("the program's own")
elif route == "ctrl-c":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    wait_for_signal(signal.SIGINT)
elif route == "sigterm":
    wait_for_signal(signal.SIGTERM)
elif route == "own sigterm handler":
    signal.signal(signal.SIGTERM, lambda *_: (note("own handler"), sys.exit(7)))
    Device().start_episode("second env")
    wait_for_signal(signal.SIGTERM)
elif route == "sigterm in a hook":
    env.on_episode_closed = lambda report: (
        report.episode_id == "idle" and os.kill(os.getpid(), signal.SIGTERM),
        Device.on_episode_closed(env, report),
    )
    env.end_episode("idle", None)
    time.sleep(5)
elif route == "blocked executor":
    ThreadPoolExecutor().submit(env.get_action, "idle", obs(0))
elif route == "trainer thread":

    def train():
        env = started()
        ready.set()
        threading.main_thread().join()
        note(f"still open: {env.episode_stats().open}")

    ready = threading.Event()
    threading.Thread(target=train).start()
    ready.wait()
elif route == "fork":
    if os.fork() == 0:
        sys.exit()
    os.wait()
elif route in ("runner ends", "runner gets sigterm"):
    if route == "runner ends":
        [actor] = (getattr(group, "_worker_manager", None) or group._WorkerSet__worker_manager).actors().values()
        actor.__ray_terminate__.remote()
    else:
        os.kill(on_runners(lambda runner: os.getpid())[-1], signal.SIGTERM)
    eventually(lambda: os.path.exists(log) and "closed" in open(log).read())  # noqa: SIM115
    note("runner gone")
else:
    assert route == "end"
